"""Collectives on Python objects, which are sent as pickles."""

from __future__ import annotations

import io
import pickle
from array import array
from typing import Any

from horovod import _native
from horovod.common.exceptions import PermanentHorovodInternalError
from horovod.common.layout import rank
from horovod.common.pickling import dumps
from horovod.common.process_sets import ProcessSet, global_process_set, id_of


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

    Raises:
        HorovodInternalError: The root could not pickle its object. The root raises pickle's error.
    """
    place = name, id_of(process_set), root_rank
    is_root = _native.is_initialized() and rank() == root_rank
    pickled, error = _pickle(obj if is_root else None)
    length = array("Q", [len(pickled)])
    _native.broadcast((as_buffer(length),), None, "broadcast_object", *place)
    if not is_root:
        pickled = array("B", [0]) * length[0]
    _native.broadcast((as_buffer(pickled),), None, "broadcast_object", *place)
    if error is not None:
        raise error
    return obj if is_root else pickle.loads(pickled)


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    """Gather a Python object from every rank, and return the copies as a list in rank order.

    Args:
        obj: This rank's object. It must be picklable.
        name: Matches the call with those of other ranks. Unnamed calls match by their order.

    Raises:
        HorovodInternalError: Another rank could not pickle its object. It raises pickle's error.
    """
    return allgather_object_in(global_process_set, obj, name)


def allgather_object_in(process_set: ProcessSet, obj: Any, name: str | None) -> list[Any]:
    """Do what `allgather_object` does, among the members of a set."""
    place = name, id_of(process_set)
    pickled, error = _pickle(obj)
    (gathered,) = _native.allgather((as_buffer(pickled),), None, "allgather_object", *place)
    if error is not None:
        raise error
    # A pickle marks its own end, so the lengths need not be sent.
    stream = io.BytesIO(_native.to_bytes(gathered))
    return [pickle.load(stream) for _ in process_set.ranks or ()]


class _PicklingFailure:
    """Sent in place of an object that cannot be pickled. Unpickling it raises an error."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __reduce__(self) -> tuple[Any, ...]:
        return _refuse, (self._message,)


def _refuse(message: str) -> None:
    raise PermanentHorovodInternalError(message)


def _pickle(obj: Any) -> tuple[array[int], Exception | None]:
    """Return the bytes to send, and any error to raise after the other ranks have been served."""
    try:
        return array("B", dumps(obj)), None
    except Exception as error:
        if not _native.is_initialized():
            raise
        message = f"Rank {rank()} could not pickle its {type(obj).__name__}: {error!r}"
        return array("B", pickle.dumps(_PicklingFailure(message))), error


def as_buffer(values: array[int]) -> tuple[object, int, int, tuple[int], int]:
    """Describe the memory of `values` to the extension, for an in-place operation."""
    address, count = values.buffer_info()
    return values, address, address, (count * values.itemsize,), _native.DTYPES["uint8"]
