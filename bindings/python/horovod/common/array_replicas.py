"""The replica check for TensorFlow, Keras and JAX, which reads the weights as NumPy arrays."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterable, Iterator, Sequence, Tuple

import numpy as np

from horovod.common.process_sets import ProcessSet
from horovod.common.replicas import (
    FIRST_COMPARISON,
    PERIOD,
    ROW,
    TOLERANCES,
    ReplicaMonitor,
    Sketch,
    Snapshot,
)

_HOW_TO_BROADCAST = "hvd.broadcast_variables, or pass fit a BroadcastGlobalVariablesCallback,"
# The first comparison comes after this many steps, even if no weight has changed.
_LONGEST_START = 64
_CHUNK = 256 * ROW  # Elements that are projected at a time. This bounds the temporary memory.
_NOISE = np.arange(ROW) ** 2 * 7919 % 2053
_FACTORS = ((_NOISE % 2 * 2 - 1) * (_NOISE + 2048) / 2048).astype(np.float32)

# Each weight's name, and a function that reads it.
Weights = Sequence[Tuple[str, Callable[[], Any]]]

_postponements: list[Callable[[], bool]] = []


@contextlib.contextmanager
def postponed_while(condition: Callable[[], bool]) -> Iterator[None]:
    """Within this scope, skip comparisons while `condition()` holds. All ranks must agree on it."""
    _postponements.append(condition)
    try:
        yield
    finally:
        _postponements.remove(condition)


class ReplicaCheck:
    """Compares one list of weights between the ranks of a process set.

    A script may broadcast only after its first update, and may reduce gradients several times
    before that. So the first comparison waits for the first step in which the weights have changed.

    Attributes:
        steps: How many steps have begun on this rank. After a `join` the ranks' counts differ, so
            they must agree on when to call `run`.
        is_starting: Whether the first comparison is still to come.
    """

    def __init__(self, process_set: ProcessSet, how_to_broadcast: str = _HOW_TO_BROADCAST) -> None:
        self.process_set = process_set
        self.monitor = ReplicaMonitor(process_set, how_to_broadcast, is_by_position=True)
        self.steps = 0
        self.is_starting = True
        self._first_sample: list[bytes] | None = None

    @property
    def is_due(self) -> bool:
        """Whether it is time for a regular comparison, by this rank's count."""
        return self.steps % PERIOD == FIRST_COMPARISON

    def count_step(self) -> bool:
        """Count a step, and return whether this rank asks for a call of `run` in it."""
        self.steps += 1
        return (self.is_starting or self.is_due) and self.monitor.is_watching

    def run(self, name: str, weights: Weights, rates: Iterable[float]) -> None:
        """Call `compare`, unless it is too early. Every rank that is not in `join` calls this."""
        if any(condition() for condition in _postponements):
            return
        sample = [np.ravel(read())[:ROW].tobytes() for _, read in weights[-2:] if self.is_starting]
        self._first_sample = sample if self._first_sample is None else self._first_sample
        is_time = (
            not self.is_starting or sample != self._first_sample or self.steps > _LONGEST_START
        )
        if self.monitor.on_any_rank(name, is_time or not weights):
            self.compare(name, ((label, read()) for label, read in weights), rates)

    def compare(
        self, name: str, weights: Iterable[tuple[str, Any]], rates: Iterable[float]
    ) -> None:
        """Compare the named arrays and the learning rates, on every rank that is not in `join`.

        Raises:
            PermanentHorovodInternalError: They differ, and HOROVOD_REPLICA_CHECK is "error".
        """
        self.is_starting = False
        options = {
            "'learning_rate'" + (f" of optimizer {index}" if index else ""): rate
            for index, rate in enumerate(rates)
        }
        tensors: dict[str, Sketch] = {}
        for index, (label, array) in enumerate(weights):
            tensors[f"{label} (number {index})" if label in tensors else label] = _sketch(array)
        self.monitor.offer(lambda: Snapshot(options, tensors))
        self.monitor.compare(self.steps, name)


def _sketch(array: Any) -> Sketch:
    flat = np.ravel(array)
    if flat.dtype.kind == "c":
        flat = flat.view(flat.real.dtype)
    pairs = np.empty((-(-flat.size // ROW), 2))
    with np.errstate(all="ignore"):
        for start in range(0, flat.size, _CHUNK):
            chunk = flat[start : start + _CHUNK]
            terms = np.zeros(-(-chunk.size // ROW) * ROW, "f8" if flat.itemsize == 8 else "f4")
            terms[: chunk.size] = chunk
            rows = terms.reshape(-1, ROW)
            rows *= _FACTORS
            own = pairs[start // ROW :][: len(rows)]
            own[:, 0], own[:, 1] = rows.sum(1), np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return Sketch(pairs.tobytes(), TOLERANCES.get(flat.dtype.name, TOLERANCES["float32"]))
