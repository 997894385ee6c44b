"""The public collectives on pytrees. Their names and arguments are those for PyTorch."""

from __future__ import annotations

from operator import index
from typing import Any, Sequence

import jax
import numpy as np

from horovod.common.compression import Compressor, NoneCompressor
from horovod.common.process_sets import ProcessSet, global_process_set, place_in
from horovod.common.reduce_ops import Average, choose_op
from horovod.jax.callbacks import await_callbacks
from horovod.jax.operations import (
    Allgather,
    Allreduce,
    Alltoall,
    Barrier,
    Broadcast,
    Recv,
    Reducescatter,
    Send,
)
from horovod.jax.trees import Leaves, check_no_keys
from horovod.numpy import operations
from horovod.numpy.operations import Match, Reduction, check_rows

__all__ = [
    "allgather",
    "allreduce",
    "alltoall",
    "barrier",
    "broadcast",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "recv",
    "reducescatter",
    "send",
]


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
    """Combine each leaf of a pytree over all ranks, in one operation, and return the new tree.

    A leaf becomes `postscale_factor * op(prescale_factor * leaf)`. An average of integers is
    truncated toward zero. Every `op` but `Adasum` works under `grad` and `vmap`.

    Args:
        tensor: An array or a pytree, with the same paths, shapes and types on every rank.
        average: Deprecated. True means `op=Average`, and False means `op=Sum`.
        name: Matches the call with those of other ranks. Unnamed calls match by their order.
        compression: Applied before the reduction, and undone after it.
        op: `Average` (the default), `Sum`, `Min`, `Max`, `Product` or `Adasum`.
        prescale_factor: Multiplies each input. It must be a number, and not a traced value.
        postscale_factor: Multiplies the result. It too must be a number.
        process_set: The ranks that take part.

    Raises:
        HorovodInternalError: The ranks disagree on the call, or the job has ended. In a compiled
            function, JAX raises an error of its own with the same message.
    """
    check_no_keys(tensor)
    reduction = Reduction(choose_op(op, average), float(prescale_factor), float(postscale_factor))
    leaves = Leaves(tensor, compression)
    return leaves.rebuild(leaves.run(Allreduce(leaves.match(name, process_set), reduction)))


def allgather(
    tensor: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """Concatenate each leaf over all ranks, along the first dimension and in rank order.

    That dimension may differ between ranks, except under a transformation, which must know the
    result's shape beforehand. The arguments are as for `allreduce`.
    """
    leaves = Leaves(tensor)
    check_rows("allgather", leaves.originals)
    _, members = place_in(process_set)
    totals = tuple(len(each) * members for each in leaves.arrays) if leaves.is_traced else None
    return leaves.rebuild(leaves.run(Allgather(leaves.match(name, process_set), 1.0, totals)))


def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return a copy of the root's pytree on every rank. The argument is left as it is.

    Use it for parameters and optimizer states. `root_rank` is a rank of the whole job, not of
    `process_set`. The other arguments are as for `allreduce`.
    """
    leaves = Leaves(tensor)
    operation = Broadcast(leaves.match(name, process_set), index(root_rank))
    return leaves.rebuild(leaves.run(operation))


def alltoall(
    tensor: Any,
    splits: Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Split the rows of each leaf among the ranks, and return the received rows in rank order.

    Args:
        tensor: An array or a pytree. Without `splits`, its shapes must be equal on all ranks.
        splits: How many consecutive rows go to each rank, or None for equal parts. With splits, all
            leaves must have one length, and the call must be outside any transformation.
        name: Matches the call with those of other ranks. Unnamed calls match by their order.
        process_set: The ranks that take part.

    Returns:
        The received tree. If `splits` is given, a pair of that tree and a NumPy array with the
            number of rows from each rank.
    """
    leaves = Leaves(tensor)
    check_rows("alltoall", leaves.originals)
    match, (_, members) = leaves.match(name, process_set), place_in(process_set)
    if splits is None:
        if any(len(each) % members for each in leaves.arrays):
            raise ValueError(f"Without splits, alltoall needs a multiple of {members} rows")
        return leaves.rebuild(leaves.run(Alltoall(match)))
    if leaves.is_traced:
        raise NotImplementedError(
            "With splits, the shape of the result of alltoall is known only as it runs, so JAX "
            "cannot transform it; pad the parts to one length, or call it outside the function"
        )
    await_callbacks()
    arrays = list(map(np.asarray, leaves.arrays))
    received, received_splits = operations.alltoall(match, arrays, splits).run()
    return leaves.rebuild(received), received_splits


def reducescatter(
    tensor: Any,
    name: str | None = None,
    compression: Compressor = NoneCompressor,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """Combine each leaf over all ranks, and return this rank's share of its rows.

    With d rows and n ranks, rank r gets `d // n` consecutive rows, and one more if `r < d % n`.
    `op` is `Average` or `Sum`. The other arguments are as for `allreduce`.
    """
    check_no_keys(tensor)
    leaves = Leaves(tensor, compression)
    check_rows("reducescatter", leaves.originals)
    reduction = Reduction(op, float(prescale_factor), float(postscale_factor))
    return leaves.rebuild(leaves.run(Reducescatter(leaves.match(name, process_set), reduction)))


grouped_allreduce = allreduce
"""Another name for `allreduce`, since a list is a pytree."""
grouped_allgather = allgather
"""Another name for `allgather`."""
grouped_reducescatter = reducescatter
"""Another name for `reducescatter`."""


def send(
    tensor: Any, dst: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> None:
    """Send a pytree to the rank `dst` of the job. It does not wait for the matching `recv`.

    Messages match by process set and name, and those with equal names, or none, by their order. No
    gradient passes through them.
    """
    leaves = Leaves(tensor)
    leaves.run(Send(leaves.match(name, process_set), index(dst)))


def recv(
    tensor: Any, src: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """Return the pytree that the rank `src` of the job has sent.

    `tensor` only shows the paths, shapes and types to expect, and is left as it is.
    """
    leaves = Leaves(tensor)
    if leaves.is_traced:
        leaves.arrays = jax.lax.stop_gradient(leaves.arrays)
    return leaves.rebuild(leaves.run(Recv(leaves.match(name, process_set), index(src))))


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Wait until every member of `process_set` has called `barrier`."""
    Barrier(Match("barrier", None, process_set))()
