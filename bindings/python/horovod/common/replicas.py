"""The replica check: detects when the ranks' weights or optimizer options have diverged.

Normally the ranks compare only a checksum of a snapshot. If the checksums differ, each rank
compares its snapshot with the lowest rank's, allowing for rounding. Everything is sent by
allreduce, since that is the only operation in which a rank that is in `join` takes part.
"""

from __future__ import annotations

import math
import os
import pickle
import zlib
from array import array
from itertools import groupby
from typing import Any, Callable, NamedTuple, Optional

from horovod import _native
from horovod.common.exceptions import PermanentHorovodInternalError
from horovod.common.layout import rank, size
from horovod.common.process_sets import ProcessSet, id_of
from horovod.common.reduce_ops import Max

_VARIABLE = "HOROVOD_REPLICA_CHECK"
_MODES = "off", "warn", "error"
_OFF, _WARN, _ERROR = range(3)

# Steps between two snapshots. A snapshot has a fixed cost that matters for small models, so it is
# better to check all tensors rarely than a few at every step.
PERIOD = 160
# The first snapshot is of the second step, since some scripts broadcast after their first.
FIRST_COMPARISON = 2

ROW = 1024  # The number of elements that are summarized by one projection.
# Relative tolerances. For 16-bit floats they are 8 units in the last place, else thousands.
TOLERANCES = {"bfloat16": 2**-4, "float16": 2**-7, "float32": 2**-12, "float64": 2**-30}
_OPTION_TOLERANCE = 1e-6
# Added to a row's norm, since a weight near zero keeps the rounding errors from when it was larger.
_NORM_FLOOR = 0.01
_ABSENT = -math.inf  # The neutral element of Max.


class Sketch(NamedTuple):
    """A summary of a tensor: two numbers for each row of `ROW` elements."""

    # Pairs of float64: the row's projection on a fixed pseudo-random vector, and its norm.
    rows: bytes
    tolerance: float  # How far rounding may move a projection, as a fraction of the norm.


class Snapshot(NamedTuple):
    """One rank's optimizer options and tensors at one step, by name and in reporting order."""

    options: dict[str, float]
    tensors: dict[str, Sketch]


# Returns None until the snapshot has arrived from the GPU.
SnapshotReader = Callable[[], Optional[Snapshot]]


class ReplicaMonitor:
    """Decides when to take snapshots, compares them between ranks, and reports a difference.

    Args:
        process_set: The ranks that should be replicas.
        how_to_broadcast: The framework's calls that make the ranks equal, for the report.
        is_by_position: Pair the tensors by their order, since their names may differ by rank.

    Raises:
        ValueError: HOROVOD_REPLICA_CHECK has an unknown value.
    """

    def __init__(
        self, process_set: ProcessSet, how_to_broadcast: str, is_by_position: bool = False
    ) -> None:
        self._process_set, self._how_to_broadcast = process_set, how_to_broadcast
        self._is_by_position = is_by_position
        self._mode = _read_mode()
        # These depend only on what the ranks have exchanged, so they are equal on all ranks.
        self.next_comparison: float = FIRST_COMPARISON
        self._has_been_equal = False
        self._read: SnapshotReader | None = None

    @property
    def is_watching(self) -> bool:
        """Whether the check is on, and has found no difference yet."""
        return self._mode != _OFF and self.next_comparison != math.inf

    @property
    def has_found_equal(self) -> bool:
        """Whether there has been a comparison, and none has found a difference."""
        return self._has_been_equal and self.is_watching

    def wants_snapshot(self, step: int) -> bool:
        """Return whether the framework should call `offer` in this step."""
        return step + 1 == self.next_comparison and self._read is None and self._mode != _OFF

    def offer(self, read: SnapshotReader) -> None:
        """Keep a snapshot for the next comparison."""
        self._read = read

    def compare(self, step: int, name: str) -> None:
        """Compare the snapshots. All ranks call this, at each step from `next_comparison` on.

        Raises:
            PermanentHorovodInternalError: They differ, and the mode is "error".
        """
        own = None if self._read is None else self._read()
        checksum = 0 if own is None else _checksum(own)
        # Sending both signs lets one Max find the maximum and the minimum.
        facts = [self._mode, self._read is None, own is None, checksum, -checksum, -rank()]
        mode, is_missing, is_late, high, minus_low, minus_first = self._max(name, array("d", facts))
        self._mode = int(mode)  # The strictest rank decides.
        if is_missing:
            # Some rank has no snapshot. All must be from the same step, so all take a new one.
            self._read, self.next_comparison = None, math.inf if mode == _OFF else step + 1
            return
        if own is None or is_late:  # Try again at the next step, rather than wait for a GPU.
            return
        self._read, first_rank = None, int(-minus_first)
        difference = None if high == -minus_low else self._find_difference(name, own, first_rank)
        if difference is None:
            self._has_been_equal = True
            self.next_comparison = step + PERIOD
        else:
            self.next_comparison = math.inf
            report = f"The ranks are training different models. At step {step}, {difference}"
            self.report("replicas", f"{report}. If this is meant, set {_VARIABLE}=off", first_rank)

    def on_any_rank(self, name: str, answer: bool) -> bool:
        """Return whether any rank of the set passes True. Ranks that are in `join` do not count."""
        return bool(self._max(name, array("d", [answer]))[0])

    def report(self, topic: str, text: str, reporter: int) -> None:
        """Have the rank `reporter` warn, and raise on all ranks if the mode is "error"."""
        if rank() == reporter:
            _native.warn_once(topic, text)
        if self._mode == _ERROR:
            raise PermanentHorovodInternalError(text)

    def _find_difference(self, name: str, own: Snapshot, first_rank: int) -> str | None:
        """Describe the first item that differs from `first_rank`'s by more than rounding."""
        reference: Snapshot = self._broadcast(name, own, first_rank)
        if self._is_by_position:
            own = own._replace(tensors=dict(zip(reference.tensors, own.tensors.values())))
        # For each rank: minus the index of its first difference, and the value if it is an option.
        table = array("d", [_ABSENT]) * (2 * size())
        labels = [*reference.options, *reference.tensors]
        index = _first_difference(own, reference)
        if index is not None:
            table[2 * rank()], table[2 * rank() + 1] = -index, own.options.get(labels[index], 0)
        self._max(name, table)
        earliest = max(table[::2])
        if earliest == _ABSENT:
            return None
        ranks = [each for each, found in enumerate(table[::2]) if found == earliest]
        label = labels[int(-earliest)]
        who = f"on {_describe(ranks)} differs from that on rank {first_rank}"
        if -earliest >= len(reference.options):
            return f"the tensor '{label}' {who}. Likely cause: {self._cause_for_tensor()}"
        return (
            f"the optimizer's option {label} {who}: it is {table[2 * ranks[0] + 1]:.8g} on rank "
            f"{ranks[0]} and {reference.options[label]:.8g} on rank {first_rank}. Likely cause: a "
            "scheduler is fed with a rank's own loss or metric, which needs an hvd.allreduce; "
            "or it runs on some ranks only; or a checkpoint was loaded without a broadcast"
        )

    def _cause_for_tensor(self) -> str:
        if self._has_been_equal:
            return (
                "the ranks began equal, and since then some have changed weights or gradients on "
                "their own, or their optimizer's state differs. After such a change, as after "
                f"loading a checkpoint, call {self._how_to_broadcast}"
            )
        return (
            f"a forgotten broadcast. Call {self._how_to_broadcast} before training, after loading "
            "a checkpoint, and after hvd.join()"
        )

    def _broadcast(self, name: str, value: object, root: int) -> Any:
        pickled = pickle.dumps(value) if rank() == root else b""
        (length,) = self._max(name, array("d", [len(pickled)]))
        return pickle.loads(self._max(name, array("B", pickled or bytes(int(length)))))

    def _max(self, name: str, values: array[Any]) -> array[Any]:
        address, count = values.buffer_info()
        dtype = _native.DTYPES["float64" if values.typecode == "d" else "uint8"]
        place = "gradients", f"{name}.replicas", id_of(self._process_set)
        _native.allreduce(((values, address, address, (count,), dtype),), None, *place, Max, 1, 1)
        return values


def _read_mode() -> int:
    text = os.environ.get(_VARIABLE) or _MODES[_WARN]
    if text.lower() not in _MODES:
        raise ValueError(f"{_VARIABLE} is '{text}', but must be warn, error or off")
    return _MODES.index(text.lower())


def _checksum(snapshot: Snapshot) -> int:
    """Return a number below 2**32 that does not depend on the order of the tensors."""
    checksum = zlib.crc32(array("d", snapshot.options.values()))
    for name, sketch in snapshot.tensors.items():
        checksum ^= zlib.crc32(sketch.rows, zlib.crc32(name.encode()))
    return checksum


def _first_difference(own: Snapshot, reference: Snapshot) -> int | None:
    """Return the index of the first differing option or tensor. Missing items are skipped."""
    for index, (label, value) in enumerate(reference.options.items()):
        if not _is_close(own.options.get(label, value), value, _OPTION_TOLERANCE * abs(value)):
            return index
    for index, (label, sketch) in enumerate(reference.tensors.items(), len(reference.options)):
        if not _is_alike(own.tensors.get(label, sketch), sketch):
            return index
    return None


def _is_alike(own: Sketch, reference: Sketch) -> bool:
    if own.rows == reference.rows:
        return True
    ours, theirs = array("d", own.rows), array("d", reference.rows)
    tolerance = max(own.tolerance, reference.tolerance)
    return len(ours) == len(theirs) and all(
        _is_close(a, b, tolerance * (norm + _NORM_FLOOR))
        for a, b, norm in zip(ours[::2], theirs[::2], theirs[1::2])
    )


def _is_close(a: float, b: float, margin: float) -> bool:
    if math.isfinite(a) and math.isfinite(b):
        return abs(a - b) <= margin
    return not math.isfinite(a) and not math.isfinite(b)


def _describe(ranks: list[int]) -> str:
    """Return "rank 1", or "ranks 1-3, 5"."""
    groups = groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])
    runs = [[each for _, each in run] for _, run in groups]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank {listed}" if len(ranks) == 1 else f"ranks {listed}"
