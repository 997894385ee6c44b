"""Lets `fit` finish when the ranks have different numbers of batches.

A rank that runs out stands in as after `join`, and then takes over the state of the one that has
trained longest.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from horovod._keras import host_arrays, model_state
from horovod._keras.backends import backend
from horovod._keras.callbacks.base import Callback, Logs
from horovod._keras.callbacks.replicas import Replica, meet
from horovod._keras.layers import steps_per_execution
from horovod._keras.optimizer import internals
from horovod.common.exceptions import PermanentHorovodInternalError
from horovod.common.layout import rank
from horovod.common.process_sets import ProcessSet
from horovod.common.reduce_ops import Sum
from horovod.common.waiting import record_join, stand_in


class _Progress(NamedTuple):
    """How far a rank has come in an epoch."""

    steps: float = 0  # By the optimizers' counters.
    executions: float = 0
    due: float = math.inf  # The sums that it holds belong to the update after so many steps.
    is_done: float = True
    is_reduced: float = True
    has_failed: float = False


class UnevenBatches(Callback):
    """Comes before the user's callbacks."""

    def __init__(self, replica: Replica) -> None:
        super().__init__()
        self._replica = replica
        self._accumulators = [
            each.accumulator for each in replica.distributions if each.accumulator is not None
        ]
        self._lengths: dict[int, int] = {}
        self._has_batches = False  # Whether this rank has yet to say that it has run out.
        self._executions = 0
        self._counts_before: list[int] = []
        self._due: float | None = None  # It is fixed once this rank has had its last batch.

    def begin_epoch(self, lengths: dict[int, int]) -> None:
        """Expect all ranks to end this epoch. Each has so many batches, or 0 if that is unknown."""
        self._lengths, self._has_batches, self._executions, self._due = lengths, True, 0, None
        self._counts_before = self._count_steps()

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        """Take over the unfinished sums of the ranks that end here."""
        if self._has_batches and self._executions and self._executions in self._lengths.values():
            self._hand_over_sums()
        self._executions += 1

    def on_test_begin(self, logs: Logs = None) -> None:
        """Wait for the ranks that have more batches."""
        self._end_batches()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        """Wait for the ranks that have more batches, unless validation has."""
        self._end_batches()

    def share_failure(self, error: Exception) -> None:
        """If the step has failed because some ranks have no batches left, have those raise too."""
        if self._has_batches and "not supported with Join" in str(error):
            self._has_batches, process_set = False, self._replica.reducing_set()
            stand_in(process_set)
            meet(process_set, "end of batches", *_Progress(has_failed=True))

    def _end_batches(self) -> None:
        if self._has_batches:
            self._has_batches = False
            if self._executions == self._lengths[rank()] and self._hand_over_sums():
                self._due = math.inf
            while not self._wait_for_others(is_done=True):
                pass

    def _wait_for_others(self, is_done: bool) -> bool:
        """Stand in until all ranks are here, and catch up. Return whether all are done."""
        process_set = self._replica.reducing_set()
        if not process_set.included():
            return True
        backend.finish_steps()
        stand_in(process_set)
        steps = max((b - a for a, b in zip(self._counts_before, self._count_steps())), default=0)
        due = steps + self._passes_to_next_update() if self._due is None else self._due
        own = _Progress(steps, self._executions, due, is_done, self._replica.is_reduced())
        rows = {k: _Progress(*row) for k, row in meet(process_set, "end of batches", *own).items()}
        if any(row.has_failed for row in rows.values()):
            raise PermanentHorovodInternalError(
                f"Rank {rank()} has run out of batches before others have, and cannot stand in for "
                "them, since their step has a collective other than allreduce. Give all ranks "
                "equally many batches, as with steps_per_epoch"
            )
        root = max(rows, key=lambda each: rows[each][:2])
        short = [each for each, row in rows.items() if row[:2] < rows[root][:2]]
        if is_done or rank() in short:
            self._due = due
        all_are_done = all(row.is_done for row in rows.values())
        # Ranks that are done run no callback meanwhile, and so can catch up later.
        if short and (all_are_done or not all(rows[each].is_done for each in short)):
            self._catch_up(rows, root, short, process_set)
        return all_are_done

    def _catch_up(
        self, rows: dict[int, _Progress], root: int, short: list[int], process_set: ProcessSet
    ) -> None:
        record_join()
        if stranded := [each for each in short if rows[each].due <= rows[root].steps]:
            raise PermanentHorovodInternalError(
                f"Rank {stranded[0]} has run out of batches between two updates, so rank {root} "
                "has made the next without the gradients that it had summed. Give all ranks "
                "equally many batches, or multiples of backward_passes_per_step"
            )
        if all(row.is_reduced for row in rows.values()):
            local = self._replica.local_variables(process_set)
            model_state.broadcast_model(self._replica.model, root, local, process_set)

    def _hand_over_sums(self) -> bool:
        """Move the unfinished sums of the ranks that end here to one that goes on, if any does."""
        heir = max(self._lengths, key=self._lengths.__getitem__)
        is_foreseen = all(self._lengths.values()) and self._lengths[heir] > self._executions
        if not self._accumulators or not is_foreseen or isinstance(self, UnevenExecutions):
            return False
        backend.finish_steps()
        gives, process_set = self._lengths[rank()] == self._executions, self._replica.process_set
        local = self._replica.local_variables(process_set)
        for total in (each for one in self._accumulators for each in one.sums_without(local)):
            (own,) = self._replica.read([total])
            given, name = own if gives else np.zeros_like(own), f"sums after {self._executions}"
            (taken,) = host_arrays.allreduce([given], name, Sum, process_set=process_set)
            if gives or rank() == heir:
                backend.write([total], [np.zeros_like(own) if gives else own + taken])
        return True

    def _passes_to_next_update(self) -> float:
        counts = self._replica.read([each.counter for each in self._accumulators])
        pairs = zip(self._accumulators, map(int, counts))
        return min((each.passes - count for each, count in pairs if count), default=math.inf)

    def _count_steps(self) -> list[int]:
        counters = list(map(internals.step_counter, self._replica.optimizers))
        return list(map(int, self._replica.read(counters)))


class UnevenExecutions(UnevenBatches):
    """For `steps_per_execution`, with which a rank may run out in the middle of one call."""

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        """Stand in for the rest of the others' call, before a callback can wait for them."""
        lengths = set(self._lengths.values())
        if self._has_batches and (len(lengths) > 1 or lengths == {0}):
            self._wait_for_others(is_done=False)


def callback_for(replica: Replica) -> UnevenBatches:
    """Return one that acts at the end of a batch only if it must, since that slows `fit` down."""
    return (UnevenExecutions if steps_per_execution(replica.model) > 1 else UnevenBatches)(replica)
