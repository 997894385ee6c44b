"""Reports when the ranks of a `fit` diverge: in their weights, learning rates or early stopping."""

from __future__ import annotations

import zlib
from typing import Any

from horovod._keras.callbacks.base import Callback, Logs
from horovod._keras.callbacks.replicas import Replica, exchange_rows
from horovod._keras.callbacks.uneven import UnevenBatches

# A key in the callbacks' `params`: the largest number of batches on any rank.
LONGEST_EPOCH = "horovod_steps"

_ADVICE = (
    "If a callback such as EarlyStopping or ReduceLROnPlateau decides by a metric, also pass fit "
    "hvd.callbacks.MetricAverageCallback(), and give all ranks the same callbacks"
)


class ConsistencyCheck(Callback):
    """Runs before the user's callbacks. It also tells `uneven` when an epoch begins."""

    def __init__(self, replica: Replica, uneven: UnevenBatches) -> None:
        super().__init__()
        self._replica, self._uneven, self._check = replica, uneven, replica.check
        self._is_watching = False
        self._is_whole = False  # Whether all ranks have begun this epoch.

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        """Find out who takes part in the epoch, and with how many batches."""
        rows = self._exchange_between_epochs(is_leaving=False)
        lengths = {each: int(row[0]) for each, row in rows.items()}
        self._check.steps = int(max(row[1] for row in rows.values()))
        self._is_watching = any(row[2] for row in rows.values())
        # A rank with fewer epochs may be in the script's own `join`, which our `join` must not end.
        self._is_whole = len(rows) == self._replica.process_set.size()
        if self._is_whole:
            self._uneven.begin_epoch(lengths)
        if all(lengths.values()):
            self.params[LONGEST_EPOCH] = max(lengths.values())

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        """Compare the replicas, if it is time."""
        if self._is_watching and self._check.is_due:
            self._compare_replicas()
        self._check.steps += 1

    def end_epoch(self, epoch: int) -> None:
        """Report if the user's callbacks have stopped, or changed the rate of, only some ranks."""
        if not self._is_whole:
            return
        replica, rates = self._replica, self._replica.read_rates()
        stops = getattr(replica.model, "stop_training", False)
        checksum = zlib.crc32(ascii([f"{each:.5e}" for each in rates]).encode())
        own = stops, checksum, rates[0] if rates else 0, replica.is_reduced()
        rows = exchange_rows(replica.process_set, "end of epoch", *own)
        first = min(rows)
        stopping = [each for each, row in rows.items() if row[0]]
        other = next((each for each, row in rows.items() if row[1] != rows[first][1]), None)
        if 0 < len(stopping) < len(rows):
            all_stop = all(row[3] for row in rows.values())
            replica.model.stop_training = stops or all_stop
            text = f"Only some ranks, such as rank {stopping[0]}, stop after epoch {epoch + 1}"
            text += ", so all stop there" if all_stop else ""
            self._check.monitor.report("callbacks", f"{text}. {_ADVICE}", first)
        if other is not None and self._is_watching:
            text = (
                f"The ranks are training different models. After epoch {epoch + 1}, the learning "
                f"rate is {rows[first][2]:.6g} on rank {first} and {rows[other][2]:.6g} on rank "
                f"{other}. {_ADVICE}"
            )
            self._check.monitor.report("replicas", text, first)

    def end_training(self) -> None:
        """Compare the replicas once more."""
        rows = self._exchange_between_epochs(is_leaving=True)
        has_trained = any(row[1] for row in rows.values())
        if len(rows) > 1 and has_trained and any(row[2] for row in rows.values()):
            self._compare_replicas()

    def _exchange_between_epochs(self, is_leaving: bool) -> dict[int, Any]:
        """Return the rows of the ranks that, like this one, begin an epoch or end training."""
        length = max((self.params or {}).get("steps") or 0, 0)
        own = length, self._check.steps, self._check.monitor.is_watching, is_leaving
        rows = exchange_rows(self._replica.process_set, "between epochs", *own)
        return {each: row for each, row in rows.items() if row[3] == is_leaving}

    def _compare_replicas(self) -> None:
        self._replica.compare()
        self._is_watching = self._check.monitor.is_watching


class ConsistencyCheckEnd(Callback):
    """Runs after the user's callbacks, so that the check sees what they have done."""

    def __init__(self, consistency: ConsistencyCheck) -> None:
        super().__init__()
        self._consistency = consistency

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        """Call `ConsistencyCheck.end_epoch`."""
        self._consistency.end_epoch(epoch)

    def on_train_end(self, logs: Logs = None) -> None:
        """Call `ConsistencyCheck.end_training`."""
        self._consistency.end_training()
