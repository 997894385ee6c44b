"""Converts between NumPy arrays and the memory that the library reads and writes.

The library knows the common numeric types. An array of any other type is *opaque*: it is sent as
bytes, together with a checksum of its type, so that no rank reads those bytes as another type.
"""

from __future__ import annotations

import math
import zlib
from typing import Any, Sequence, Tuple

import numpy as np

from horovod import _native
from horovod.common.exceptions import PermanentHorovodInternalError

Buffer = Tuple[object, int, int, Tuple[int, ...], int]

_CHECKSUM_BYTES = 4


def as_array(value: Any) -> Any:
    """Return `value` as an array, or raise TypeError if its bytes are not all of its content."""
    if type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray):
        raise TypeError("A masked array would lose its mask; pass array.filled(...)")
    array = np.asarray(value)
    if array.dtype.hasobject:
        raise TypeError(
            f"An array of type {array.dtype} holds references, which mean nothing to another rank; "
            "use broadcast_object or allgather_object"
        )
    return array


def as_target(value: Any) -> Any:
    """Return an array that shares its memory with `value`, for an in-place operation."""
    if not isinstance(value, np.ndarray):
        raise TypeError(f"An in-place operation needs an array, not a {type(value).__name__}")
    if not value.flags.writeable:
        raise ValueError("An in-place operation cannot write to a read-only array; pass a copy")
    return as_array(value)


def is_opaque(array: Any) -> bool:
    """Return whether the library does not know the type of this array."""
    return array.dtype.name not in _native.DTYPES


def dense(array: Any) -> Any:
    """Return the array itself if the library can read it, and else a copy that it can."""
    if not array.dtype.isnative and not is_opaque(array):
        return array.astype(array.dtype.newbyteorder("="), order="C")
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy()


def reducible(array: Any) -> Any:
    """Like `dense`, for a reduction. Floats of 8 bits become float32."""
    if not is_opaque(array):
        return dense(array)
    if array.dtype.name.startswith("float8"):
        return array.astype(np.float32, order="C")
    raise TypeError(
        f"An array of type {array.dtype} cannot be reduced; convert it to a boolean, integer, "
        "float or complex type with parts of at most 64 bits, or allgather it"
    )


def describe(source: Any, output: Any) -> Buffer:
    """Describe two dense arrays to the extension. They may be the same."""
    shape, code = source.shape, _native.DTYPES.get(source.dtype.name)
    if code is None:
        shape, code = (*shape, source.itemsize), _native.DTYPES["uint8"]
    return (source, output), source.ctypes.data, output.ctypes.data, shape, code


def layout_of(arrays: Sequence[Any]) -> str:
    """Return the types as text if the library cannot compare them, and else an empty string."""
    return ", ".join(str(each.dtype) for each in arrays) if any(map(is_opaque, arrays)) else ""


def marker(layout: str) -> Buffer:
    """Return an empty tensor whose shape is a checksum, which the library compares."""
    empty = np.empty((0, _checksum(layout)), np.float32)
    return describe(empty, empty)


def adopt(capsule: Any, like: Any) -> Any:
    """Return a result that the library allocated, as an array with the rows' type and shape."""
    memory = np.from_dlpack(_Capsule(capsule))
    as_bytes = np.asarray(_Writable(memory))
    return np.ndarray((len(memory), *like.shape[1:]), like.dtype, as_bytes)


def pack(arrays: Sequence[Any], layout: str) -> Any:
    """Join dense arrays of one length into rows of bytes, each of which ends with a checksum.

    This is for the operations that take no group, to which a marker could be added.
    """
    rows = len(arrays[0])
    columns = [np.ndarray((rows, _row_bytes(each)), np.uint8, each) for each in arrays]
    return np.hstack([*columns, np.tile(_checksum_bytes(layout), (rows, 1))])


def unpack(packed: Any, like: Sequence[Any], layout: str) -> list[Any]:
    """Undo `pack`, and return arrays whose rows have the types and shapes of those in `like`."""
    if (packed[:, -_CHECKSUM_BYTES:] != _checksum_bytes(layout)).any():
        raise PermanentHorovodInternalError(
            f"Mismatched data: this rank expects {layout}, but another has sent something else"
        )
    arrays, start = [], 0
    for each in like:
        own = packed[:, start : start + _row_bytes(each)].copy()
        arrays.append(np.ndarray((len(packed), *each.shape[1:]), each.dtype, own))
        start += own.shape[1]
    return arrays


def _row_bytes(array: Any) -> int:
    return int(math.prod(array.shape[1:]) * array.itemsize)


def _checksum_bytes(layout: str) -> Any:
    return np.frombuffer(_checksum(layout).to_bytes(_CHECKSUM_BYTES, "little"), np.uint8)


def _checksum(layout: str) -> int:
    return zlib.crc32(ascii(layout).encode()) >> 1


class _Capsule:
    """Wraps a DLPack capsule from the library, since `np.from_dlpack` takes no bare capsule."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0  # The CPU.


class _Writable:
    """The bytes of an array from `np.from_dlpack`, which makes it read-only."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (owner.nbytes,),
            "data": (owner.ctypes.data, False),
        }
