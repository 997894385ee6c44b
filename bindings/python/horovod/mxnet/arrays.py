"""Creates and copies MXNet's arrays, of both `mx.nd` and `mx.np`."""

from __future__ import annotations

import contextlib
import ctypes
from typing import Any, Iterable, Iterator, Sequence

import mxnet as mx
import numpy as np
from mxnet.base import _LIB, check_call

from horovod import _native

NDArray = Any  # MXNet has no annotations.


def code_of_type(tensor: NDArray) -> int:
    """Return the library's code for the element type."""
    dtype = np.dtype(tensor.dtype)
    return _native.DTYPES[dtype.names[0] if dtype.names else dtype.name]  # bfloat16 is a record.


def as_group(tensors: Iterable[NDArray]) -> list[NDArray]:
    """Check that all tensors of a grouped call are MXNet arrays, and return them as a list."""
    if isinstance(tensors, mx.nd.NDArray):
        raise TypeError("A grouped operation takes a list of tensors, not one tensor")
    group = list(tensors)
    for each in group:
        if not isinstance(each, mx.nd.NDArray):
            raise TypeError(f"Expected an NDArray of MXNet, not {type(each).__name__}")
    return group


@contextlib.contextmanager
def handling_arrays() -> Iterator[None]:
    """Pause autograd, and allow shapes that are empty or contain a 0."""
    with mx.autograd.pause(), mx.np_shape(True):
        yield


class Buffer:
    """Dense CPU memory with a fixed address, which only copies and the library write to.

    A user's tensor cannot be used directly. It may be sparse, on a GPU, or in a oneDNN layout that
    a pending operator has yet to choose.
    """

    def __init__(self, like: NDArray, shape: Sequence[int]) -> None:
        self.array = mx.nd.empty(tuple(shape), mx.cpu(), like.dtype)
        address = ctypes.c_void_p()
        check_call(_LIB.MXNDArrayGetData(self.array.handle, ctypes.byref(address)))
        self.address = address.value or 0

    @classmethod
    def copy_of(cls, tensor: NDArray) -> Buffer:
        """Return a buffer into which the engine will copy `tensor`."""
        buffer = cls(tensor, tensor.shape)
        copy(tensor, buffer.array)
        return buffer

    def present(self, like: NDArray) -> NDArray:
        """Return the buffer as a result: on the device of `like`, and of its class if dense."""
        result = self.array.as_in_context(like.ctx)
        return result.as_np_ndarray() if isinstance(like, mx.np.ndarray) else result


def copy(source: NDArray, target: NDArray) -> NDArray:
    """Schedule a copy, and return `target`."""
    if all(source.shape):
        mx.nd._internal._copyto(source.as_nd_ndarray(), out=target.as_nd_ndarray())
    return target
