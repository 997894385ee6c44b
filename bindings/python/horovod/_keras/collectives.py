"""Collectives on anything that can be converted to a tensor, and on Python objects.

Those on values return a tensor of Keras's backend. They return a NumPy value in TensorFlow's graph
mode, where they run in Keras's session, and for a 64-bit type that JAX lacks. Those on objects
block the caller, and cannot be part of a compiled function.
"""

from __future__ import annotations

from typing import Any

from horovod._keras.backends import backend
from horovod._keras.model_state import broadcast_variables
from horovod.common import objects, waiting
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.common.reduce_ops import Average, choose_op


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Any = backend.compression.none,
) -> Any:
    """Combine `value` over all ranks, element by element, and return the result.

    Args:
        value: Anything that can be converted to a tensor, of the same shape and type on all ranks.
        name: Matches the call with those of other ranks. Unnamed calls match by their order.
        average: Deprecated. True means `op=Average`, and False means `op=Sum`.
        prescale_factor: Multiplies each input.
        postscale_factor: Multiplies the result.
        op: `Average` (the default), `Sum`, `Min`, `Max`, `Product` or `Adasum`.
        compression: Applied before the reduction, and undone after it.
    """
    chosen = choose_op(op, average)
    return backend.allreduce(value, name, chosen, prescale_factor, postscale_factor, compression)


def allgather(value: Any, name: str | None = None) -> Any:
    """Return the values of all ranks, concatenated along the first dimension in rank order.

    Only the first dimension may differ between ranks. `name` is as for `allreduce`.
    """
    return backend.allgather(value, name)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    """Return a copy of the `value` of `root_rank` on every rank. `name` is as for `allreduce`."""
    return backend.broadcast(value, root_rank, name)


def reducescatter(value: Any, name: str | None = None, op: int = Average) -> Any:
    """Combine `value` over all ranks, and return this rank's share of the rows.

    `op` is `Average` or `Sum`. `name` is as for `allreduce`.
    """
    return backend.reducescatter(value, name, op)


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send a Python object from one rank to all ranks.

    Args:
        obj: On the root, the object to send. It must be picklable. Other ranks' values are ignored.
        root_rank: The rank that sends, as numbered in the whole job.
        name: Matches the call with those of other ranks. Unnamed calls match by their order.
        process_set: The ranks that take part.

    Returns:
        `obj` itself on the root, and a copy of it on the other ranks.
    """
    backend.finish_steps()
    return objects.broadcast_object(obj, root_rank, name, process_set)


def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Gather a picklable object from every rank, and return the copies in rank order.

    `name` and `process_set` are as for `broadcast_object`.
    """
    backend.finish_steps()
    return objects.allgather_object_in(process_set, obj, name)


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Wait until every member of `process_set` has called `barrier`."""
    backend.finish_steps()
    waiting.barrier(process_set)


def join(device: int = -1) -> int:
    """Signal that this rank has run out of data, and wait until every rank has called `join`.

    Meanwhile the other ranks' allreduces continue. This rank contributes nothing to them, but still
    counts in the divisor of `Average`. `device` has no effect.

    Returns:
        The last rank to join, which is the same on every rank.
    """
    backend.finish_steps()
    return waiting.join(device)


def broadcast_global_variables(root_rank: int) -> None:
    """Broadcast all variables from `root_rank` in Keras's session. It needs graph mode."""
    variables = backend.global_variables()
    if variables is None:
        raise RuntimeError(
            "broadcast_global_variables does not support eager execution; pass "
            "hvd.callbacks.BroadcastGlobalVariablesCallback(root_rank) to fit"
        )
    broadcast_variables(variables, root_rank)
