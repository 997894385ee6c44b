"""Collectives on Python objects, which travel as pickles."""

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
    """Return the root's `obj`: itself on the root, and a copy elsewhere.

    What the other ranks pass as `obj` is ignored.

    Raises:
        HorovodInternalError: The root could not pickle its object, and raises pickle's own error.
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
    """Return a list with a copy of each rank's `obj`, in rank order.

    Raises:
        HorovodInternalError: Another rank could not pickle its object, and raises pickle's error.
    """
    return allgather_object_in(global_process_set, obj, name)


def allgather_object_in(process_set: ProcessSet, obj: Any, name: str | None) -> list[Any]:
    """Do what `allgather_object` does, among the members of a set."""
    place = name, id_of(process_set)
    pickled, error = _pickle(obj)
    (gathered,) = _native.allgather((as_buffer(pickled),), None, "allgather_object", *place)
    if error is not None:
        raise error
    # A pickle marks its own end, so the lengths need not travel.
    stream = io.BytesIO(_native.to_bytes(gathered))
    return [pickle.load(stream) for _ in process_set.ranks or ()]


class _Refusal:
    """Travels in place of an object that cannot, and raises where it is unpickled."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __reduce__(self) -> tuple[Any, ...]:
        return _refuse, (self._message,)


def _refuse(message: str) -> None:
    raise PermanentHorovodInternalError(message)


def _pickle(obj: Any) -> tuple[array[int], Exception | None]:
    """Return the bytes to send, and what to raise afterwards: the other ranks are waiting."""
    try:
        return array("B", dumps(obj)), None
    except Exception as error:
        if not _native.is_initialized():
            raise
        message = f"Rank {rank()} could not pickle its {type(obj).__name__}: {error!r}"
        return array("B", pickle.dumps(_Refusal(message))), error


def as_buffer(values: array[int]) -> tuple[object, int, int, tuple[int], int]:
    """Describe the memory of `values` to the extension, for an operation in place."""
    address, count = values.buffer_info()
    return values, address, address, (count * values.itemsize,), _native.DTYPES["uint8"]
