"""The extension module, which wraps hvd.h for Python. Only this package may use it.

Every operation takes a `finish` argument. If it is None, the call blocks and returns the results
that the library allocated, as DLPack capsules. Otherwise the call returns a handle, and `wait`
returns `finish` and those results. `wait` can be repeated until `release` is called. In both cases
`buffers` and `finish` stay alive while the library needs them. Lists of integers are passed as
bytes, packed by the array module.

A result on a GPU is (memory, device index, shape), for `move_gpu_result`. `wait` also returns the
buffers that are on a GPU.
"""

from typing import Any, Callable, Protocol, overload

from typing_extensions import TypeAlias

# The owner of the memory, the input's address, the output's address, the shape, a value of DTYPES.
_CpuBuffer: TypeAlias = tuple[object, int, int, tuple[int, ...], int]
# The same, then the device index and the stream. `synchronize` calls the owner's `end` after the
# wait.
_GpuBuffer: TypeAlias = tuple[Any, int, int, tuple[int, ...], int, int, int]
_Buffers: TypeAlias = tuple[_CpuBuffer | _GpuBuffer, ...]
_Results: TypeAlias = tuple[Any, ...]
_Finish: TypeAlias = Callable[..., Any]

class _Operation(Protocol):
    @overload
    def __call__(
        self, buffers: _Buffers, finish: None, scope: str, name: str | None, set: int, /, *more: Any
    ) -> _Results: ...
    @overload
    def __call__(
        self,
        buffers: _Buffers,
        finish: _Finish,
        scope: str,
        name: str | None,
        set: int,
        /,
        *more: Any,
    ) -> int: ...

DTYPES: dict[str, int]

# The comment on each operation lists its further arguments, `more`.
allreduce: _Operation  # op, prescale, postscale, and optionally whether it is HVD_ON_DEMAND
reducescatter: _Operation  # op, prescale, postscale
allgather: _Operation
allgather_into: _Operation  # The outputs' sizes in bytes, as int64. It has no results.
broadcast: _Operation  # root
# The set's size, and int64 splits or None. The last result is the received splits.
alltoall: _Operation
barrier: _Operation
join: _Operation  # Its result is the last rank to join, as an int32.
send: _Operation  # peer
recv: _Operation  # peer
recv_any: _Operation  # Its result is the sender, as an int32.

# `types` are Tensor and Parameter. `dtypes` maps the types of the fast path to values of DTYPES.
def define_plain_tensors(
    types: tuple[type, type],
    dtypes: dict[Any, int],
    hold_storage: Callable[[Any], object],
    empty_like: Callable[[Any], object],
    dlpack_exchange_api: object,
    /,
) -> None: ...

# The fast path for a plain tensor: dense, real and on the CPU. For any other it does nothing and
# returns None. In `flags`, 1 means in place and 2 returns a handle instead of the output. `collect`
# waits for such a handle, and returns None for any other handle.
def allreduce_plain(
    tensor: object, flags: int, name: str | None, set: int, op: int, pre: float, post: float, /
) -> Any: ...
def collect(handle: int, /) -> Any: ...

# Starts one allreduce of the flattened tensors, in place, and returns a handle for `wait` and
# `release`. Unless all are plain, it does nothing and returns None.
def allreduce_plain_group(
    tensors: tuple[object, ...],
    scope: str,
    name: str,
    set: int,
    op: int,
    pre: float,
    post: float,
    /,
) -> int | None: ...

# Returns a DLPack capsule of `size` bytes from hvd_allocate_shared.
def allocate_shared(size: int, /) -> Any: ...

# The arguments are those that `horovod.torch.internals.find_cpu_allocator` returns.
def install_torch_allocator(
    addresses: tuple[int, ...], methods: int, allocate: int, raw_deleter: int, /
) -> bool: ...
def share_gradients(sizes_as_uint64: bytes, limit: int, /) -> None: ...
def is_shared_gradient(address: int, /) -> bool: ...
def version() -> str: ...
def init(
    agreement: str,
    ranks_as_int32: bytes,
    rank: int = ...,
    size: int = ...,
    broadcast: Callable[[bytes], bytes] = ...,
    allgather: Callable[[bytes], bytes] = ...,
    /,
) -> None: ...
def shutdown() -> None: ...
def abort(cause: str, /) -> None: ...
def is_initialized() -> bool: ...
def layout() -> tuple[int, int, int, int, int, int, int]: ...
def host_updates() -> int: ...
def report_state(event: int, /) -> None: ...
def warn_once(topic: str, text: str, /) -> None: ...
def offer_stacks(describe: Callable[[], bytes], faulthandler_signal: int, /) -> None: ...
def withdraw_stacks() -> None: ...
def add_process_set(ranks_as_int32: bytes, /) -> int: ...
def add_process_set_among(ranks_as_int32: bytes, /) -> int: ...
def remove_process_set(set: int, /) -> None: ...
def start_timeline(path: bytes, mark_cycles: bool, /) -> None: ...
def stop_timeline() -> None: ...
def poll(handle: int, /) -> bool: ...
def wait(handle: int, /) -> tuple[_Finish, _Results, tuple[_GpuBuffer, ...]] | None: ...
def release(handle: int, /) -> None: ...

# Lets the stream of a GPU operation wait for it. A later `wait` tells whether the output is valid.
def wait_on_stream(handle: int, /) -> None: ...

# Returns whether `wait` would no longer block.
def wait_for(handle: int, seconds: float, /) -> bool: ...

# Returns the ranks as int32. `members` is the size of the operation's process set.
def find_missing_ranks(handle: int, members: int, /) -> bytes: ...

# A wait calls `serve(name)` if it cannot end until this rank starts the operation of that name.
def on_demand(serve: Callable[[str], None], /) -> None: ...
def checksum(address: int, size: int, /) -> int: ...
def to_bytes(result: object, /) -> bytes: ...
def gpu_synchronize() -> None: ...

# `allocate(device, stream, callers_stream, shape, dtype)` returns a tensor and its address. The
# library uses the tensor on `stream`, and may release it while that work is still queued. For
# scratch memory, which no caller uses, the two streams are the same.
def serve_gpu_memory(
    allocate: Callable[[int, int, int, list[int], int], tuple[Any, int]], /
) -> None: ...
def offer_gpu_memory() -> None: ...
def withdraw_gpu_memory() -> None: ...
def add_nccl_folder(folder: bytes, /) -> None: ...
def nccl_version() -> int: ...

# Each kernel takes the number of elements, and then the fields of its argument struct in
# extension/one_bit/kernels.h. Pointers are passed as addresses.
def one_bit_update_moments(count: int, /, *job: float) -> None: ...
def one_bit_pack(count: int, /, *job: float) -> None: ...
def one_bit_combine(count: int, /, *job: int) -> None: ...
def one_bit_track_variance(count: int, /, *job: float) -> float: ...
def one_bit_descend(count: int, /, *job: float) -> None: ...
def one_bit_sum_of_squares(count: int, address: int, /) -> float: ...
def one_bit_use_instruction_set(index: int, /) -> str | None: ...
