"""Prepares operations on groups of NumPy arrays, for `horovod.numpy` and `horovod.jax`."""

from __future__ import annotations

import array
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from horovod import _native
from horovod.common import waiting
from horovod.common.exceptions import PermanentHorovodInternalError
from horovod.common.process_sets import ProcessSet, id_of, place_in
from horovod.common.reduce_ops import Adasum, Average, Sum, check_adasum
from horovod.common.shares import share_of
from horovod.numpy import buffers
from horovod.numpy.buffers import Buffer, adopt, dense, describe

_LONGEST_NOTE = 1000

# The notes of the operations in flight that have one, by handle.
_notes: dict[int, str] = {}


class Match(NamedTuple):
    """What pairs an operation with those of the other ranks.

    `layout` is any text that must be equal on all ranks, such as the structure of a tree. If
    it differs, the error shows `explanation`, or else the layout itself.
    """

    scope: str
    name: str | None
    process_set: ProcessSet
    layout: str = ""
    explanation: str = ""


class Reduction(NamedTuple):
    """How to combine the ranks' arrays."""

    op: int
    prescale: float = 1.0
    postscale: float = 1.0


class Call(NamedTuple):
    """An operation that is ready to start.

    `finish` converts the library's results to arrays. `note` is added to the error of a mismatch.
    """

    operation: Any
    buffers: tuple[Buffer, ...]
    finish: Callable[..., Any]
    match: Match
    details: tuple[Any, ...] = ()
    note: str = ""

    def run(self) -> Any:
        """Run the operation, wait, and return its result."""
        try:
            results = self._launch(None)
        except PermanentHorovodInternalError as error:
            raise _with_note(error, self.note) from None
        return self.finish(*results)

    def start(self) -> int:
        """Start the operation, and return a handle for `synchronize`."""
        handle: int = self._launch(self.finish)
        if self.note:
            _notes[handle] = self.note
        return handle

    def then(self, convert: Callable[[Any], Any]) -> Call:
        """Return the same call, with `convert` applied to its result."""
        return self._replace(finish=lambda *results: convert(self.finish(*results)))

    def _launch(self, finish: Callable[..., Any] | None) -> Any:
        scope, name, process_set, *_ = self.match
        return self.operation(self.buffers, finish, scope, name, id_of(process_set), *self.details)


def synchronize(handle: int) -> Any:
    """Wait for an asynchronous operation and return its output, or None for an unknown handle.

    The handle is invalid afterwards, unless the wait was interrupted.

    Raises:
        HorovodInternalError: The operation failed.
        ValueError: Another thread is waiting for this handle.
    """
    note = _notes.pop(handle, "")
    try:
        return waiting.synchronize(handle)
    except PermanentHorovodInternalError as error:
        raise _with_note(error, note) from None


def allreduce(
    match: Match, arrays: Sequence[Any], reduction: Reduction, in_place: bool = False
) -> Call:
    """Prepare an allreduce, whose result is a list."""
    if reduction.op == Adasum:
        check_adasum(match.process_set, is_on_gpu=False)
    sources = list(map(buffers.reducible, arrays))
    if in_place and len(sources) > 1:
        _check_no_overlap(sources)
    outputs = sources if in_place else list(map(np.empty_like, sources))
    return _into(_native.allreduce, match, arrays, sources, outputs, reduction, in_place)


def reducescatter(match: Match, arrays: Sequence[Any], reduction: Reduction) -> Call:
    """Prepare a reducescatter, whose result is a list."""
    if reduction.op not in (Average, Sum):
        raise ValueError("reducescatter supports only hvd.Average and hvd.Sum; use allreduce")
    check_rows("reducescatter", arrays)
    position, members = place_in(match.process_set)
    sources = list(map(buffers.reducible, arrays))
    outputs = [
        np.empty((len(share_of(len(each), position, members)), *each.shape[1:]), each.dtype)
        for each in sources
    ]
    return _into(_native.reducescatter, match, arrays, sources, outputs, reduction, False)


def broadcast(match: Match, arrays: Sequence[Any], root: int, in_place: bool = False) -> Call:
    """Prepare a broadcast, whose result is a list."""
    sources = list(map(dense, arrays))
    outputs = sources if in_place else list(map(np.empty_like, sources))
    return _into(_native.broadcast, match, arrays, sources, outputs, (root,), in_place)


def allgather(match: Match, arrays: Sequence[Any]) -> Call:
    """Prepare an allgather, whose result is a list."""
    check_rows("allgather", arrays)
    sources = list(map(dense, arrays))

    def finish(*results: Any) -> list[Any]:
        return list(map(_restore, arrays, map(adopt, results, sources)))

    return _group(_native.allgather, match, arrays, map(describe, sources, sources), finish, ())


def alltoall(match: Match, arrays: Sequence[Any], splits: Sequence[int] | None) -> Call:
    """Prepare an alltoall of arrays of one length. Its result is a list and the received splits."""
    check_rows("alltoall", arrays)
    if len({len(each) for each in arrays}) != 1:
        raise ValueError("An alltoall with splits needs one or more arrays of the same length")
    _, members = place_in(match.process_set)
    details = members, None if splits is None else _pack_splits(splits, members)
    source, unpack, note = _message(match, list(map(dense, arrays)))

    def finish(rows: Any, counts: Any) -> tuple[list[Any], Any]:
        received = np.frombuffer(_native.to_bytes(counts), np.int64).copy()
        return list(map(_restore, arrays, unpack(adopt(rows, source)))), received

    return Call(_native.alltoall, (describe(source, source),), finish, match, details, note)


def send(match: Match, arrays: Sequence[Any], peer: int) -> Call:
    """Prepare one message with all the arrays. Its result is None."""
    source, _, note = _single_message(match, arrays)
    return Call(_native.send, (describe(source, source),), lambda: None, match, (peer,), note)


def recv(match: Match, arrays: Sequence[Any], peer: int) -> Call:
    """Prepare to receive the message of a `send` into the arrays. Its result is their list."""
    target, unpack, note = _single_message(match, arrays)

    def finish() -> list[Any]:
        return list(map(_write_back, arrays, unpack(target)))

    return Call(_native.recv, (describe(target, target),), finish, match, (peer,), note)


def check_rows(operation: str, arrays: Sequence[Any]) -> None:
    """Raise ValueError unless every array has a first dimension."""
    if any(np.ndim(each) == 0 for each in arrays):
        raise ValueError(f"{operation} works on rows, and a scalar has none; pass x.reshape(1)")


def _into(
    operation: Any,
    match: Match,
    arrays: Sequence[Any],
    sources: Sequence[Any],
    outputs: Sequence[Any],
    details: tuple[Any, ...],
    in_place: bool,
) -> Call:
    def finish() -> list[Any]:
        return list(map(_write_back if in_place else _restore, arrays, outputs))

    return _group(operation, match, arrays, map(describe, sources, outputs), finish, details)


def _group(
    operation: Any,
    match: Match,
    arrays: Sequence[Any],
    described: Any,
    finish: Callable[..., Any],
    details: tuple[Any, ...],
) -> Call:
    """Add a marker if there is more to compare than the library sees, or if the group is empty."""
    layout = "; ".join(filter(None, [match.layout, buffers.layout_of(arrays)]))
    if arrays and not layout:
        return Call(operation, tuple(described), finish, match, details)
    shown = layout if len(layout) <= _LONGEST_NOTE else f"{layout[:_LONGEST_NOTE]}..."
    meaning = match.explanation or f"compare what this rank has: {shown or 'no arrays'}"
    note = f"The last tensor stands for the types and the structure. If it differs, {meaning}"
    return Call(operation, (*described, buffers.marker(layout)), finish, match, details, note)


def _message(match: Match, sources: Sequence[Any]) -> tuple[Any, Callable[[Any], list[Any]], str]:
    """Return one array for these, a function that undoes that, and the note for a mismatch."""
    if _is_plain(match, sources):
        return sources[0], lambda received: [received], ""
    kinds = [f"{each.dtype} {each.shape[1:]}" for each in sources]
    layout = "; ".join(filter(None, [match.layout, *kinds]))
    note = f"Each row holds the bytes of: {layout}"
    return buffers.pack(sources, layout), lambda rows: buffers.unpack(rows, sources, layout), note


def _single_message(
    match: Match, arrays: Sequence[Any]
) -> tuple[Any, Callable[[Any], list[Any]], str]:
    """Like `_message`, for arrays of any shapes. Unless it is plain, the message is one row."""
    sources = list(map(dense, arrays))
    if _is_plain(match, sources):
        return _message(match, sources)
    rows = [each[np.newaxis] for each in sources or [np.empty(0)]]
    message, unpack, note = _message(match, rows)
    return message, lambda received: [each[0, ...] for each in unpack(received)], note


def _is_plain(match: Match, arrays: Sequence[Any]) -> bool:
    return len(arrays) == 1 and not match.layout and not buffers.is_opaque(arrays[0])


def _check_no_overlap(sources: Sequence[Any]) -> None:
    """Raise ValueError if dense arrays share memory, which would then be reduced twice."""
    spans = sorted((each.ctypes.data, each.nbytes) for each in sources if each.size)
    if any(start + size > following for (start, size), (following, _) in zip(spans, spans[1:])):
        raise ValueError("The arrays of an in-place group overlap; pass each element only once")


def _pack_splits(splits: Sequence[int], members: int) -> bytes:
    try:
        packed = array.array("q", list(splits))
    except (TypeError, OverflowError) as error:
        raise ValueError(f"The splits of alltoall must be a list of integers: {error}") from None
    if len(packed) != members:
        raise ValueError(
            f"Number of entries in splits is {len(packed)}, but the process set has {members} ranks"
        )
    return packed.tobytes()


def _restore(given: Any, output: Any) -> Any:
    return output.astype(given.dtype, copy=False)


def _write_back(given: Any, output: Any) -> Any:
    if output is not given:
        given[...] = output
    return given


def _with_note(error: PermanentHorovodInternalError, note: str) -> PermanentHorovodInternalError:
    if not note or not _native.is_initialized():
        return error
    return PermanentHorovodInternalError(f"{str(error).rstrip('.')}. {note}")
