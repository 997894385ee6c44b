"""Horovod's home for the helpers that share objects and variables.

Objects travel outside TensorFlow, so these add nothing to a graph and need no `session`.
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
    """Return the root's `obj`: itself on the root, and a copy elsewhere."""
    return objects.broadcast_object(obj, root_rank, name, process_set)


def broadcast_object_fn(
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[Any], Any]:
    """Return `broadcast_object` as a function of the object alone."""
    return functools.partial(
        objects.broadcast_object, root_rank=root_rank, name=name, process_set=process_set
    )


def allgather_object(
    obj: Any,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Return a list with a copy of each member's `obj`, in rank order."""
    return objects.allgather_object_in(process_set, obj, name)
