"""The public collectives on NumPy arrays. Their names and arguments are those for PyTorch."""

from __future__ import annotations

from operator import itemgetter
from typing import Any, Iterable, Sequence

import numpy as np

from horovod.common.compression import Compressor, NoneCompressor
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.common.reduce_ops import Average, choose_op
from horovod.numpy import operations
from horovod.numpy.buffers import as_array, as_target
from horovod.numpy.operations import Call, Match, Reduction

__all__ = [
    "allgather",
    "allgather_async",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "recv",
    "recv_async",
    "reducescatter",
    "reducescatter_async",
    "send",
    "send_async",
]

_only = itemgetter(0)


def allreduce(
    tensor: Any,
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = NoneCompressor,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Combine `tensor` over all ranks, and return the result as a new array of the same type.

    The result is `postscale_factor * op(prescale_factor * tensor)`. An average of integers is
    truncated toward zero.

    Args:
        tensor: An array, a list or a number, of the same shape and type on every rank.
        average: Deprecated. True means `op=Average`, and False means `op=Sum`.
        name: Matches the call with those of other ranks. Unnamed calls match by their order.
        compression: Applied before the reduction, and undone after it.
        op: `Average` (the default), `Sum`, `Min`, `Max`, `Product` or `Adasum`.
        prescale_factor: Multiplies each input.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.

    Raises:
        TypeError: The type cannot be reduced.
        HorovodInternalError: The ranks disagree on the call, or the job has ended.
    """
    reduction = Reduction(choose_op(op, average), prescale_factor, postscale_factor)
    match = Match("allreduce", name, process_set)
    return _compressed(operations.allreduce, match, [tensor], reduction, compression)[0]


def allreduce_(
    tensor: Any,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Like `allreduce`, but overwrite and return `tensor`."""
    reduction = Reduction(choose_op(op, average), prescale_factor, postscale_factor)
    match = Match("allreduce", name, process_set)
    return _allreduce_in_place(match, [tensor], reduction).run()[0]


def allreduce_async(
    tensor: Any,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start an `allreduce` and return its handle. Leave `tensor` unchanged until `synchronize`."""
    reduction = Reduction(choose_op(op, average), prescale_factor, postscale_factor)
    match = Match("allreduce", name, process_set)
    return operations.allreduce(match, [as_array(tensor)], reduction).then(_only).start()


def allreduce_async_(
    tensor: Any,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start an `allreduce_` and return its handle. Do not use `tensor` until `synchronize`."""
    reduction = Reduction(choose_op(op, average), prescale_factor, postscale_factor)
    match = Match("allreduce", name, process_set)
    return _allreduce_in_place(match, [tensor], reduction).then(_only).start()


def grouped_allreduce(
    tensors: Sequence[Any],
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = NoneCompressor,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Allreduce several arrays in one operation, and return a list of the results.

    The arrays may differ in shape and type. The other arguments are those of `allreduce`.
    """
    reduction = Reduction(choose_op(op, average), prescale_factor, postscale_factor)
    match = Match("grouped_allreduce", name, process_set)
    return _compressed(operations.allreduce, match, _listed(tensors), reduction, compression)


def grouped_allreduce_(
    tensors: Sequence[Any],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Like `grouped_allreduce`, but overwrite and return the arrays, which must not overlap."""
    reduction = Reduction(choose_op(op, average), prescale_factor, postscale_factor)
    match = Match("grouped_allreduce", name, process_set)
    return list(_allreduce_in_place(match, _listed(tensors), reduction).run())


def grouped_allreduce_async(
    tensors: Sequence[Any],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start a `grouped_allreduce` and return its handle."""
    reduction = Reduction(choose_op(op, average), prescale_factor, postscale_factor)
    match = Match("grouped_allreduce", name, process_set)
    return operations.allreduce(match, _arrays(tensors), reduction).start()


def grouped_allreduce_async_(
    tensors: Sequence[Any],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start a `grouped_allreduce_` and return its handle."""
    reduction = Reduction(choose_op(op, average), prescale_factor, postscale_factor)
    match = Match("grouped_allreduce", name, process_set)
    return _allreduce_in_place(match, _listed(tensors), reduction).start()


def allgather(
    tensor: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """Return the arrays of all ranks, concatenated along the first dimension in rank order.

    Only the first dimension may differ between ranks. Strings must have one width on all ranks.
    `name` and `process_set` are as for `allreduce`.
    """
    return operations.allgather(Match("allgather", name, process_set), [as_array(tensor)]).run()[0]


def allgather_async(
    tensor: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Start an `allgather` and return its handle. Leave `tensor` unchanged until `synchronize`."""
    match = Match("allgather", name, process_set)
    return operations.allgather(match, [as_array(tensor)]).then(_only).start()


def grouped_allgather(
    tensors: Sequence[Any], name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Allgather several arrays in one operation, and return a list. See `allgather`."""
    match = Match("grouped_allgather", name, process_set)
    return list(operations.allgather(match, _arrays(tensors)).run())


def grouped_allgather_async(
    tensors: Sequence[Any], name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Start a `grouped_allgather` and return its handle."""
    match = Match("grouped_allgather", name, process_set)
    return operations.allgather(match, _arrays(tensors)).start()


def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return a copy of the root's array on every rank.

    Args:
        tensor: Must have the same shape and type on every rank.
        root_rank: The rank that sends, as numbered in the whole job, not in `process_set`.
        name: Matches the call with those of other ranks. Unnamed calls match by their order.
        process_set: The ranks that take part.
    """
    return _broadcast(tensor, root_rank, name, process_set, in_place=False).run()


def broadcast_(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Like `broadcast`, but overwrite and return `tensor`."""
    return _broadcast(tensor, root_rank, name, process_set, in_place=True).run()


def broadcast_async(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start a `broadcast` and return its handle. Leave `tensor` unchanged until `synchronize`."""
    return _broadcast(tensor, root_rank, name, process_set, in_place=False).start()


def broadcast_async_(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start a `broadcast_` and return its handle. Do not use `tensor` until `synchronize`."""
    return _broadcast(tensor, root_rank, name, process_set, in_place=True).start()


def alltoall(
    tensor: Any,
    splits: Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Split the rows of `tensor` among the ranks, and return the received rows in rank order.

    Args:
        tensor: Must have the same type on every rank, and the same shape apart from the first
            dimension.
        splits: How many consecutive rows go to each rank. Rows beyond their sum are not sent. None
            means equal parts.
        name: Matches the call with those of other ranks. Unnamed calls match by their order.
        process_set: The ranks that take part.

    Returns:
        The received rows. If `splits` is given, a pair of those rows and an array with the number
            of rows from each rank.
    """
    rows, received_splits = _alltoall(tensor, splits, name, process_set).run()
    return rows if splits is None else (rows, received_splits)


def alltoall_async(
    tensor: Any,
    splits: Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start an `alltoall`, for which `synchronize` returns the rows and the received splits."""
    return _alltoall(tensor, splits, name, process_set).start()


def reducescatter(
    tensor: Any,
    name: str | None = None,
    compression: Compressor = NoneCompressor,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """Combine `tensor` over all ranks, and return this rank's share of the rows.

    With d rows and n ranks, rank r gets `d // n` consecutive rows, and one more if `r < d % n`.
    `op` is `Average` or `Sum`. The other arguments are those of `allreduce`.
    """
    reduction = Reduction(op, prescale_factor, postscale_factor)
    match = Match("reducescatter", name, process_set)
    return _compressed(operations.reducescatter, match, [tensor], reduction, compression)[0]


def reducescatter_async(
    tensor: Any,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Start a `reducescatter` and return its handle. Leave `tensor` unchanged until it is done."""
    reduction = Reduction(op, prescale_factor, postscale_factor)
    match = Match("reducescatter", name, process_set)
    return operations.reducescatter(match, [as_array(tensor)], reduction).then(_only).start()


def grouped_reducescatter(
    tensors: Sequence[Any],
    name: str | None = None,
    compression: Compressor = NoneCompressor,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Any]:
    """Reducescatter several arrays in one operation, and return a list. See `reducescatter`."""
    reduction = Reduction(op, prescale_factor, postscale_factor)
    match = Match("grouped_reducescatter", name, process_set)
    return _compressed(operations.reducescatter, match, _listed(tensors), reduction, compression)


def grouped_reducescatter_async(
    tensors: Sequence[Any],
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Start a `grouped_reducescatter` and return its handle."""
    reduction = Reduction(op, prescale_factor, postscale_factor)
    match = Match("grouped_reducescatter", name, process_set)
    return operations.reducescatter(match, _arrays(tensors), reduction).start()


def send(
    tensor: Any, dst: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> None:
    """Send an array to the rank `dst` of the job. It does not wait for the matching `recv`.

    Messages match by process set and name, and those with equal names, or none, by their order.
    """
    operations.send(Match("message", name, process_set), [as_array(tensor)], dst).run()


def send_async(
    tensor: Any, dst: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Start a `send` and return its handle. Leave `tensor` unchanged until `synchronize`."""
    return operations.send(Match("message", name, process_set), [as_array(tensor)], dst).start()


def recv(
    tensor: Any, src: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """Receive what the rank `src` of the job has sent into `tensor`, and return `tensor`.

    Raises:
        HorovodInternalError: The shape or type differs, or `src` has left without sending it.
    """
    return _recv(tensor, src, name, process_set).run()


def recv_async(
    tensor: Any, src: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Start a `recv` and return its handle. Do not use `tensor` until `synchronize`."""
    return _recv(tensor, src, name, process_set).start()


def _listed(tensors: Iterable[Any]) -> list[Any]:
    if isinstance(tensors, np.ndarray):
        raise TypeError("A grouped operation takes a list of arrays, not one array")
    return list(tensors)


def _arrays(tensors: Iterable[Any]) -> list[Any]:
    return list(map(as_array, _listed(tensors)))


def _compressed(
    prepare: Any, match: Match, tensors: list[Any], reduction: Reduction, compression: Compressor
) -> list[Any]:
    pairs = [compression.compress(as_array(each)) for each in tensors]
    results = prepare(match, [compressed for compressed, _ in pairs], reduction).run()
    return [compression.decompress(each, context) for each, (_, context) in zip(results, pairs)]


def _allreduce_in_place(match: Match, tensors: list[Any], reduction: Reduction) -> Call:
    call = operations.allreduce(match, list(map(as_target, tensors)), reduction, in_place=True)
    return call.then(lambda _: tensors)


def _broadcast(
    tensor: Any, root: int, name: str | None, process_set: ProcessSet, in_place: bool
) -> Call:
    array = as_target(tensor) if in_place else as_array(tensor)
    call = operations.broadcast(Match("broadcast", name, process_set), [array], root, in_place)
    return call.then(lambda results: tensor if in_place else results[0])


def _alltoall(
    tensor: Any, splits: Sequence[int] | None, name: str | None, process_set: ProcessSet
) -> Call:
    call = operations.alltoall(Match("alltoall", name, process_set), [as_array(tensor)], splits)
    return call.then(lambda results: (results[0][0], results[1]))


def _recv(tensor: Any, src: int, name: str | None, process_set: ProcessSet) -> Call:
    call = operations.recv(Match("message", name, process_set), [as_target(tensor)], src)
    return call.then(lambda _: tensor)
