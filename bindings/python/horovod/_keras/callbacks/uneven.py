"""Lets `fit` finish when the ranks have different numbers of batches.

A rank that runs out of batches waits in `join`, and then copies the state of the rank that has
trained longest.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from horovod._keras import model_state
from horovod._keras.backends import backend
from horovod._keras.callbacks.base import Callback, Logs
from horovod._keras.callbacks.replicas import Replica, exchange_rows
from horovod._keras.layers import steps_per_execution
from horovod._keras.optimizer import internals
from horovod.common.exceptions import PermanentHorovodInternalError
from horovod.common.layout import rank
from horovod.common.process_sets import ProcessSet
from horovod.common.reduce_ops import Sum
from horovod.common.waiting import join_in, record_join
from horovod.numpy.collectives import allreduce


class _Progress(NamedTuple):
    """How far a rank has come in an epoch."""

    steps: float = 0  # By the optimizers' counters.
    executions: float = 0
    due: float = math.inf  # The step at which its accumulated gradients are due to be applied.
    is_done: float = True
    is_reduced: float = True
    has_failed: float = False


class UnevenBatches(Callback):
    """Runs before the user's callbacks."""

    def __init__(self, replica: Replica) -> None:
        super().__init__()
        self._replica = replica
        self._accumulators = [
            each.accumulator for each in replica.distributions if each.accumulator is not None
        ]
        self._lengths: dict[int, int] = {}
        self._has_batches = False  # True until this rank has reported that it has run out.
        self._executions = 0
        self._counts_before: list[int] = []
        self._due: float | None = None  # Fixed once this rank has had its last batch.

    def begin_epoch(self, lengths: dict[int, int]) -> None:
        """Start an epoch. `lengths` has each rank's number of batches, or 0 if that is unknown."""
        self._lengths, self._has_batches, self._executions, self._due = lengths, True, 0, None
        self._counts_before = self._count_steps()

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        """Take over the accumulated gradients of the ranks whose batches end here."""
        if self._has_batches and self._executions and self._executions in self._lengths.values():
            self._transfer_sums()
        self._executions += 1

    def on_test_begin(self, logs: Logs = None) -> None:
        """Wait for the ranks that have more batches."""
        self._end_batches()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        """Wait for the ranks that have more batches, unless that was done before validation."""
        self._end_batches()

    def share_failure(self, error: Exception) -> None:
        """If the step failed because some ranks have no batches left, make those raise too."""
        if self._has_batches and "not supported with Join" in str(error):
            self._has_batches, process_set = False, self._replica.reducing_set()
            join_in(process_set)
            exchange_rows(process_set, "end of batches", *_Progress(has_failed=True))

    def _end_batches(self) -> None:
        if self._has_batches:
            self._has_batches = False
            if self._executions == self._lengths[rank()] and self._transfer_sums():
                self._due = math.inf
            while not self._wait_for_others(is_done=True):
                pass

    def _wait_for_others(self, is_done: bool) -> bool:
        """Wait in `join` for all ranks, and catch up with them. Return whether all are done."""
        process_set = self._replica.reducing_set()
        if not process_set.included():
            return True
        backend.finish_steps()
        join_in(process_set)
        steps = max((b - a for a, b in zip(self._counts_before, self._count_steps())), default=0)
        due = steps + self._passes_to_next_update() if self._due is None else self._due
        own = _Progress(steps, self._executions, due, is_done, self._replica.is_reduced())
        rows = {
            k: _Progress(*row)
            for k, row in exchange_rows(process_set, "end of batches", *own).items()
        }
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
        # Ranks that are done run no callback meanwhile, so they can catch up later.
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

    def _transfer_sums(self) -> bool:
        """Move the accumulated gradients of the ranks that end here to a rank that continues."""
        receiver = max(self._lengths, key=self._lengths.__getitem__)
        is_foreseen = all(self._lengths.values()) and self._lengths[receiver] > self._executions
        if not self._accumulators or not is_foreseen or isinstance(self, UnevenExecutions):
            return False
        backend.finish_steps()
        gives, process_set = self._lengths[rank()] == self._executions, self._replica.process_set
        local = self._replica.local_variables(process_set)
        for total in (each for one in self._accumulators for each in one.sums_without(local)):
            (own,) = self._replica.read([total])
            given, name = own if gives else np.zeros_like(own), f"sums after {self._executions}"
            taken = allreduce(given, name=name, op=Sum, process_set=process_set)
            if gives or rank() == receiver:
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
        """Join for the rest of the other ranks' call, before a callback can wait for them."""
        lengths = set(self._lengths.values())
        if self._has_batches and (len(lengths) > 1 or lengths == {0}):
            self._wait_for_others(is_done=False)


def callback_for(replica: Replica) -> UnevenBatches:
    """Return the callback. It hooks the end of a batch only if needed, as that slows `fit` down."""
    return (UnevenExecutions if steps_per_execution(replica.model) > 1 else UnevenBatches)(replica)
