"""The collectives for MXNet.

Most are queued on MXNet's engine, and return their arrays immediately. A failure raises MXNetError
where the result, or anything computed from it, is read. Allgather and alltoall block, since the
shape of their result depends on the other ranks.
"""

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
from horovod.common.reduce_ops import Adasum, Average, check_adasum, choose_op
from horovod.common.shares import share_of
from horovod.mxnet.arrays import Buffer, NDArray, as_group, code_of_type, copy, handling_arrays
from horovod.mxnet.engine import Call, Kind


def allreduce(
    tensor: NDArray,
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> NDArray:
    """Combine `tensor` over all ranks, element by element, and return the result.

    Args:
        tensor: Must have the same shape and type on every rank.
        average: Deprecated. True means `op=Average`, and False means `op=Sum`.
        name: Matches the call with those of other ranks. Unnamed calls match by their order.
        priority: Among operations that are ready together, the engine starts higher priorities
            first.
        prescale_factor: Multiplies each input.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.
        op: `Average` (the default), `Sum`, `Min`, `Max`, `Product` or `Adasum`.
    """
    how = choose_op(op, average), prescale_factor, postscale_factor
    return _run(Call(Kind.ALLREDUCE, "allreduce", name, priority, process_set, *how), [tensor])[0]


def allreduce_(
    tensor: NDArray,
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> NDArray:
    """Like `allreduce`, but overwrite and return `tensor`."""
    how = choose_op(op, average), prescale_factor, postscale_factor
    call = Call(Kind.ALLREDUCE, "allreduce", name, priority, process_set, *how)
    return _run(call, [tensor], in_place=True)[0]


def grouped_allreduce(
    tensors: Iterable[NDArray],
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> list[NDArray]:
    """Allreduce several tensors in one operation, and return a list. See `allreduce`."""
    how = choose_op(op, average), prescale_factor, postscale_factor
    return _run(
        Call(Kind.ALLREDUCE, "grouped_allreduce", name, priority, process_set, *how), tensors
    )


def grouped_allreduce_(
    tensors: Iterable[NDArray],
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> list[NDArray]:
    """Like `grouped_allreduce`, but overwrite the tensors, and return a list of them."""
    how = choose_op(op, average), prescale_factor, postscale_factor
    call = Call(Kind.ALLREDUCE, "grouped_allreduce", name, priority, process_set, *how)
    return _run(call, tensors, in_place=True)


def broadcast(
    tensor: NDArray,
    root_rank: int,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> NDArray:
    """Return a copy of the root's tensor on every rank.

    `tensor` must have the same shape and type on all ranks. `root_rank` is numbered in the whole
    job. The other arguments are those of `allreduce`.
    """
    call = Call(Kind.BROADCAST, "broadcast", name, priority, process_set, root=root_rank)
    return _run(call, [tensor])[0]


def broadcast_(
    tensor: NDArray,
    root_rank: int,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> NDArray:
    """Like `broadcast`, but overwrite and return `tensor`."""
    call = Call(Kind.BROADCAST, "broadcast", name, priority, process_set, root=root_rank)
    return _run(call, [tensor], in_place=True)[0]


def reducescatter(
    tensor: NDArray,
    op: int = Average,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> NDArray:
    """Combine `tensor` over all ranks, and return this rank's share of the rows.

    With d rows and n ranks, rank r gets `d // n` consecutive rows, and one more if `r < d % n`.
    `op` is `Average` or `Sum`. The other arguments are those of `allreduce`.

    Raises:
        ValueError: The tensor is a scalar.
    """
    how = op, prescale_factor, postscale_factor
    call = Call(Kind.REDUCESCATTER, "reducescatter", name, priority, process_set, *how)
    return _run(call, [tensor])[0]


def grouped_reducescatter(
    tensors: Iterable[NDArray],
    op: int = Average,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[NDArray]:
    """Reducescatter several tensors in one operation, and return a list. See `reducescatter`."""
    how = op, prescale_factor, postscale_factor
    call = Call(Kind.REDUCESCATTER, "grouped_reducescatter", name, priority, process_set, *how)
    return _run(call, tensors)


def _run(call: Call, tensors: Iterable[NDArray], in_place: bool = False) -> list[NDArray]:
    group = as_group(tensors)
    if call.kind is Kind.ALLREDUCE and call.op == Adasum:
        check_adasum(call.process_set, is_on_gpu=False)
    with handling_arrays():
        inputs = outputs = list(map(Buffer.copy_of, group))
        if call.kind is Kind.REDUCESCATTER:
            outputs = [_new_share(each, call.process_set) for each in group]
        call.push(inputs, outputs)
        if in_place:
            return [copy(output.array, each) for output, each in zip(outputs, group)]
        return list(map(Buffer.present, outputs, group))


def _new_share(tensor: NDArray, process_set: ProcessSet) -> Buffer:
    if not tensor.shape:
        raise ValueError("reducescatter does not support scalar inputs; pass tensor.reshape(1)")
    rows = share_of(tensor.shape[0], *place_in(process_set))
    return Buffer(tensor, (len(rows), *tensor.shape[1:]))


def allgather(
    tensor: NDArray,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> NDArray:
    """Return the tensors of all ranks, concatenated along the first dimension in rank order.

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
    """Allgather several tensors in one operation, and return a list. See `allgather`."""
    return _gather("grouped_allgather", name, tensors, process_set)


def alltoall(
    tensor: NDArray,
    splits: Sequence[int] | NDArray | None = None,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Split the rows of `tensor` among the ranks, and return the received rows in rank order.

    `splits` says how many consecutive rows go to each rank, and None means equal parts. The other
    arguments are those of `allgather`.

    Returns:
        The received rows. If `splits` is given, a pair of those rows and the number of rows from
            each rank.

    Raises:
        ValueError: The splits do not fit the tensor or the set.
        MXNetError: The ranks disagree on the call, or the job has ended.
    """
    _, members = place_in(process_set)
    details = members, None if splits is None else _pack(splits, members)
    rows, counts = _run_and_wait(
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
    results = _run_and_wait(_native.allgather, scope, name, group, process_set) if group else ()
    return list(map(_adopt, results, group))


def _run_and_wait(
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
    else:  # The result's rows are counted from its size in bytes, so a row must not be empty.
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
