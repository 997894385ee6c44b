"""Collectives on anything that can be made a tensor.

Each returns a tensor of Keras's backend. In TensorFlow's graph mode it runs in Keras's session,
and returns a NumPy value.
"""

from __future__ import annotations

from typing import Any

from horovod._keras.backends import backend
from horovod._keras.model_state import broadcast_variables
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
    """Return `postscale_factor * op(prescale_factor * value)` over all ranks, or their mean."""
    chosen = choose_op(op, average)
    return backend.allreduce(value, name, chosen, prescale_factor, postscale_factor, compression)


def allgather(value: Any, name: str | None = None) -> Any:
    """Return the rows of all ranks, in rank order. Their number may differ."""
    return backend.allgather(value, name)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    """Return the root's value."""
    return backend.broadcast(value, root_rank, name)


def reducescatter(value: Any, name: str | None = None, op: int = Average) -> Any:
    """Return this rank's rows of what `allreduce` would give."""
    return backend.reducescatter(value, name, op)


def broadcast_global_variables(root_rank: int) -> None:
    """Give all variables of TensorFlow's graph mode the root's values, in Keras's session."""
    variables = backend.global_variables()
    if variables is None:
        raise RuntimeError(
            "broadcast_global_variables does not support eager execution; pass "
            "hvd.callbacks.BroadcastGlobalVariablesCallback(root_rank) to fit"
        )
    broadcast_variables(variables, root_rank)
