"""The operations that wait, since an array needs a shape that only the other ranks can tell."""

from __future__ import annotations

import ctypes
import math
from array import array
from typing import Any, Iterable, Sequence

import mxnet as mx
import numpy as np

from horovod import _native
from horovod.common.exceptions import HorovodInternalError
from horovod.common.process_sets import ProcessSet, global_process_set, id_of, place_in
from horovod.mxnet.arrays import Buffer, NDArray, as_group, code_of_type, handling_arrays


def allgather(
    tensor: NDArray,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> NDArray:
    """Return the tensors of all ranks, joined along the first dimension in rank order.

    Args:
        tensor: Has the same type on every rank, and the same shape but for the first dimension.
        name: Matches the call with those of other ranks. Unnamed calls match by their order.
        priority: Has no effect, since the call waits.
        process_set: The ranks that take part.

    Raises:
        MXNetError: The ranks disagree on the call, or the job has ended.
    """
    return _gather("allgather", name, [tensor], process_set)[0]


def grouped_allgather(
    tensors: Iterable[NDArray],
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> list[NDArray]:
    """Return a list with the `allgather` of each tensor, from one operation."""
    return _gather("grouped_allgather", name, tensors, process_set)


def alltoall(
    tensor: NDArray,
    splits: Sequence[int] | NDArray | None = None,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send consecutive rows to each member, and return those of all senders, in their order.

    `splits` says how many go to each, and None means equal parts. The other arguments are those of
    `allgather`.

    Returns:
        The rows. If `splits` is given, a pair of them and how many came from each member.

    Raises:
        ValueError: The splits do not fit the tensor or the set.
        MXNetError: The ranks disagree on the call, or the job has ended.
    """
    _, members = place_in(process_set)
    details = members, None if splits is None else _pack(splits, members)
    rows, counts = _run(
        _native.alltoall, "alltoall", name, as_group([tensor]), process_set, details
    )
    if splits is None:
        return _adopt(rows, tensor)
    received = mx.nd.array(array("q", _native.to_bytes(counts)).tolist(), mx.cpu(), "int32")
    if isinstance(splits, mx.nd.NDArray):
        received = received.as_in_context(splits.ctx)
    is_numpy = isinstance(tensor, mx.np.ndarray)
    return _adopt(rows, tensor), received.as_np_ndarray() if is_numpy else received


def _gather(
    scope: str, name: str | None, tensors: Iterable[NDArray], process_set: ProcessSet
) -> list[NDArray]:
    group = as_group(tensors)
    results = _run(_native.allgather, scope, name, group, process_set) if group else ()
    return list(map(_adopt, results, group))


def _run(
    operation: Any,
    scope: str,
    name: str | None,
    group: list[NDArray],
    process_set: ProcessSet,
    details: tuple[Any, ...] = (),
) -> Any:
    with handling_arrays():
        buffers = tuple(map(_describe, group))
    try:
        return operation(buffers, None, scope, name, id_of(process_set), *details)
    except HorovodInternalError as error:
        raise mx.MXNetError(str(error)) from error


def _describe(tensor: NDArray) -> tuple[object, int, int, tuple[int, ...], int]:
    if not tensor.shape:
        raise ValueError("A rank-zero tensor has no rows to send; pass tensor.reshape(1)")
    if math.prod(tensor.shape[1:]):
        buffer = Buffer.copy_of(tensor)
    else:  # Rows are counted by their bytes, so each needs some.
        buffer = Buffer(tensor, [tensor.shape[0], *(each or 1 for each in tensor.shape[1:])])
    buffer.array.wait_to_read()
    return buffer, buffer.address, buffer.address, buffer.array.shape, code_of_type(tensor)


def _adopt(result: object, like: NDArray) -> NDArray:
    data = _native.to_bytes(result)
    with handling_arrays():
        row_bytes = np.dtype(like.dtype).itemsize * math.prod(each or 1 for each in like.shape[1:])
        buffer = Buffer(like, (len(data) // row_bytes, *like.shape[1:]))
        if buffer.array.size:
            ctypes.memmove(buffer.address, data, len(data))
        return buffer.present(like)


def _pack(splits: Sequence[int] | NDArray, members: int) -> bytes:
    counts = splits.asnumpy() if isinstance(splits, mx.nd.NDArray) else np.asarray(splits)
    if counts.dtype.kind not in "iu":
        raise ValueError(f"The splits of alltoall must be integers, not {counts.dtype}")
    if counts.shape != (members,):
        raise ValueError(
            f"Number of entries in splits must be {members}, one for each member, "
            f"but its shape is {counts.shape}"
        )
    return counts.astype(np.int64).tobytes()
