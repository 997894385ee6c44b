"""Blocking collectives on NumPy arrays, which work with every backend of Keras."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from horovod import _native
from horovod.common.process_sets import ProcessSet, global_process_set, id_of, place_in

_SCOPE = "keras"
_DLPACK_CPU = (1, 0)


def allreduce(
    arrays: Sequence[Any],
    name: str | None,
    op: int,
    prescale: float = 1.0,
    postscale: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Allreduce the arrays in one operation, and return the results."""
    sources = [np.asarray(array, order="C") for array in arrays]
    outputs = [np.empty_like(source) for source in sources]
    buffers = tuple(map(_describe, sources, outputs))
    _native.allreduce(buffers, None, _SCOPE, name, id_of(process_set), op, prescale, postscale)
    return outputs


def broadcast(
    array: Any, root_rank: int, name: str | None, process_set: ProcessSet = global_process_set
) -> Any:
    """Return a copy of the root's array."""
    copy = np.array(array, order="C")
    _native.broadcast((_describe(copy, copy),), None, _SCOPE, name, id_of(process_set), root_rank)
    return copy


def allgather(array: Any, name: str | None) -> Any:
    """Return the rows of all ranks, in rank order."""
    source = np.asarray(array, order="C")
    (result,) = _native.allgather((_describe(source, source),), None, _SCOPE, name, 0)
    return _Result(result).as_array(source.dtype)


def reducescatter(array: Any, name: str | None, op: int) -> Any:
    """Return this rank's rows of the reduction."""
    source = np.asarray(array, order="C")
    position, count = place_in(global_process_set)
    shape = [(length + count - 1 - position) // count for length in source.shape[:1]]
    output = np.empty((*shape, *source.shape[1:]), source.dtype)
    _native.reducescatter((_describe(source, output),), None, _SCOPE, name, 0, op, 1.0, 1.0)
    return output


def has_64_bits(value: Any) -> bool:
    """Return whether `value` is, or contains, a NumPy value that Keras would cast to 32 bits."""
    if isinstance(value, (list, tuple)):
        return any(map(has_64_bits, value))
    return isinstance(value, (np.ndarray, np.generic)) and value.dtype.name.endswith("64")


def has_supported_type(array: Any) -> bool:
    """Return whether the library supports the type of this array."""
    return array.dtype.name in _native.DTYPES


def _describe(source: Any, output: Any) -> tuple[object, int, int, tuple[int, ...], int]:
    if not has_supported_type(source):
        raise ValueError(f"Tensor type {source.dtype} is not supported")
    addresses = source.ctypes.data, output.ctypes.data
    return ((source, output), *addresses, source.shape, _native.DTYPES[source.dtype.name])


class _Result:
    """Wraps a DLPack capsule from the library, since `np.from_dlpack` takes no bare capsule."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

    def as_array(self, dtype: Any) -> Any:
        return np.from_dlpack(self).view(dtype)
