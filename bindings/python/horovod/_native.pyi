"""The extension module, which is hvd.h for Python. Only this package may use it.

A collective takes `finish`. If that is None, the call blocks and returns the results that the
library allocated, as DLPack capsules. Otherwise it returns a handle, and `wait` gives `finish` back
with those results, again and again until `release`. Either way `buffers` and `finish` stay alive
while the library needs them.
"""

from typing import Any, Callable, overload

from typing_extensions import TypeAlias

# The owner of the memory, the input's address, the output's address, the shape, a value of DTYPES.
_Buffers: TypeAlias = tuple[tuple[object, int, int, tuple[int, ...], int], ...]
_Results: TypeAlias = tuple[Any, ...]
_Finish: TypeAlias = Callable[..., Any]

DTYPES: dict[str, int]

def version() -> str: ...
def init(
    ranks_as_int32: bytes,
    rank: int = ...,
    size: int = ...,
    broadcast: Callable[[bytes], bytes] = ...,
    /,
) -> None: ...
def shutdown() -> None: ...
def is_initialized() -> bool: ...
def layout() -> tuple[int, int, int, int, int, int, int]: ...
@overload
def allreduce(
    buffers: _Buffers,
    finish: None,
    scope: str,
    name: str | None,
    op: int,
    prescale: float,
    postscale: float,
    /,
) -> _Results: ...
@overload
def allreduce(
    buffers: _Buffers,
    finish: _Finish,
    scope: str,
    name: str | None,
    op: int,
    prescale: float,
    postscale: float,
    /,
) -> int: ...
@overload
def allgather(buffers: _Buffers, finish: None, scope: str, name: str | None, /) -> _Results: ...
@overload
def allgather(buffers: _Buffers, finish: _Finish, scope: str, name: str | None, /) -> int: ...
@overload
def broadcast(
    buffers: _Buffers, finish: None, scope: str, name: str | None, root: int, /
) -> _Results: ...
@overload
def broadcast(
    buffers: _Buffers, finish: _Finish, scope: str, name: str | None, root: int, /
) -> int: ...
def barrier(buffers: tuple[()], finish: None, scope: str, name: str | None, /) -> _Results: ...
def poll(handle: int, /) -> bool: ...
def wait(handle: int, /) -> tuple[_Finish, _Results] | None: ...
def release(handle: int, /) -> None: ...
def to_bytes(result: object, /) -> bytes: ...
