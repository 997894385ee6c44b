"""The helpers that broadcast objects and variables, under Horovod's module name.

Objects are sent outside TensorFlow, so these functions add nothing to a graph, and ignore
`session`.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

from horovod.common import objects
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.tensorflow.variables import broadcast_variables

__all__ = ["allgather_object", "broadcast_object", "broadcast_object_fn", "broadcast_variables"]


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send a Python object from one rank to all ranks.

    Args:
        obj: On the root, the object to send. It must be picklable. Other ranks' values are ignored.
        root_rank: The rank that sends, as numbered in the whole job.
        session: Has no effect.
        name: Matches the call with those of other ranks. Unnamed calls match by their order.
        process_set: The ranks that take part.

    Returns:
        `obj` itself on the root, and a copy of it on the other ranks.
    """
    return objects.broadcast_object(obj, root_rank, name, process_set)


def broadcast_object_fn(
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[Any], Any]:
    """Return a function of one object that calls `broadcast_object` with these arguments."""
    return functools.partial(
        objects.broadcast_object, root_rank=root_rank, name=name, process_set=process_set
    )


def allgather_object(
    obj: Any,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Gather a Python object from every rank, and return the copies as a list in rank order.

    Args:
        obj: This rank's object. It must be picklable.
        session: Has no effect.
        name: Matches the call with those of other ranks. Unnamed calls match by their order.
        process_set: The ranks that take part.
    """
    return objects.allgather_object_in(process_set, obj, name)
