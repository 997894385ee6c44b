"""Collectives on Python objects, which travel as pickles."""

from __future__ import annotations

import io
import pickle
from array import array
from typing import Any

import cloudpickle

from horovod import _native
from horovod.common.layout import rank, size
from horovod.common.process_sets import ProcessSet, global_process_set, id_of


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the root's `obj`: itself on the root, and a copy elsewhere.

    What the other ranks pass as `obj` is ignored.
    """
    place = name, id_of(process_set), root_rank
    is_root = _native.is_initialized() and rank() == root_rank
    pickled = array("B", cloudpickle.dumps(obj) if is_root else b"")
    length = array("Q", [len(pickled)])
    _native.broadcast((_as_bytes(length),), None, "broadcast_object", *place)
    if not is_root:
        pickled = array("B", [0]) * length[0]
    _native.broadcast((_as_bytes(pickled),), None, "broadcast_object", *place)
    return obj if is_root else pickle.loads(pickled)


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    """Return a list with a copy of each rank's `obj`, in rank order."""
    pickled = array("B", cloudpickle.dumps(obj))
    (gathered,) = _native.allgather((_as_bytes(pickled),), None, "allgather_object", name, 0)
    # A pickle marks its own end, so the lengths need not travel.
    stream = io.BytesIO(_native.to_bytes(gathered))
    return [pickle.load(stream) for _ in range(size())]


def _as_bytes(values: array[int]) -> tuple[object, int, int, tuple[int], int]:
    address, count = values.buffer_info()
    return values, address, address, (count * values.itemsize,), _native.DTYPES["uint8"]
