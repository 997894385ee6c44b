"""The extension module, which is hvd.h for Python. Only this package may use it.

An operation takes `finish`. If that is None, the call blocks and returns the results that the
library allocated, as DLPack capsules. Otherwise it returns a handle, and `wait` gives `finish` back
with those results, again and again until `release`. Either way `buffers` and `finish` stay alive
while the library needs them. Lists of integers travel as bytes, packed by the array module.

A result on a GPU is (memory, device index, shape), for `move_gpu_result`. `wait` also gives back
the buffers that are on a GPU.
"""

from typing import Any, Callable, Protocol, overload

from typing_extensions import TypeAlias

# The owner of the memory, the input's address, the output's address, the shape, a value of DTYPES.
_CpuBuffer: TypeAlias = tuple[object, int, int, tuple[int, ...], int]
# Then the device's index and the stream. `synchronize` calls the owner's `end` after the wait.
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

# Each with what it takes as `more`.
allreduce: _Operation  # op, prescale, postscale
reducescatter: _Operation  # op, prescale, postscale
allgather: _Operation
allgather_into: _Operation  # The outputs' sizes in bytes, as int64. It has no results.
broadcast: _Operation  # root
alltoall: _Operation  # The set's size, and int64 splits or None. The last result is those received.
barrier: _Operation
join: _Operation  # Its result is the last rank to join, as an int32.
send: _Operation  # peer
recv: _Operation  # peer

# `types` are Tensor and Parameter, and `dtypes` maps those that are plain to values of DTYPES.
def define_plain_tensors(
    types: tuple[type, type],
    dtypes: dict[Any, int],
    hold_storage: Callable[[Any], object],
    empty_like: Callable[[Any], object],
    /,
) -> None: ...

# Returns None, having done nothing, unless the tensor is plain. `flags` adds 1 for in place, and 2
# for a handle instead of the output. `collect` takes such a handle, and gives None for any other.
def allreduce_plain(
    tensor: object, flags: int, name: str | None, set: int, op: int, pre: float, post: float, /
) -> Any: ...
def collect(handle: int, /) -> Any: ...
def version() -> str: ...
def init(
    agreement: str,
    ranks_as_int32: bytes,
    rank: int = ...,
    size: int = ...,
    broadcast: Callable[[bytes], bytes] = ...,
    /,
) -> None: ...
def shutdown() -> None: ...
def is_initialized() -> bool: ...
def layout() -> tuple[int, int, int, int, int, int, int]: ...
def host_updates() -> int: ...
def report_state(event: int, /) -> None: ...
def offer_stacks(describe: Callable[[], bytes], faulthandler_signal: int, /) -> None: ...
def withdraw_stacks() -> None: ...
def add_process_set(ranks_as_int32: bytes, /) -> int: ...
def remove_process_set(set: int, /) -> None: ...
def start_timeline(path: bytes, mark_cycles: bool, /) -> None: ...
def stop_timeline() -> None: ...
def poll(handle: int, /) -> bool: ...
def wait(handle: int, /) -> tuple[_Finish, _Results, tuple[_GpuBuffer, ...]] | None: ...
def release(handle: int, /) -> None: ...
def to_bytes(result: object, /) -> bytes: ...
def gpu_stream(device: int, /) -> int: ...
def gpu_synchronize() -> None: ...
def move_gpu_result(memory: object, to_address: int, stream: int, /) -> None: ...
def add_nccl_folder(folder: bytes, /) -> None: ...
def nccl_version() -> int: ...
