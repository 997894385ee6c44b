"""Callbacks that keep the progress of `fit` in an elastic state. Their order does not matter."""

from __future__ import annotations

from typing import Any

from horovod._keras.backends import backend
from horovod._keras.callbacks.base import Callback, Logs


class CommitStateCallback(Callback):
    """Commits an elastic state regularly, and at the end of each epoch.

    Args:
        state: The state to commit.
        batches_per_commit: The number of batches between two commits.
    """

    def __init__(self, state: Any, batches_per_commit: int = 1) -> None:
        super().__init__()
        if batches_per_commit < 1:
            raise ValueError(f"batches_per_commit must be at least 1, not {batches_per_commit}")
        self.state = state
        self.batches_per_commit = batches_per_commit
        self._batches = 0
        self._supports_tf_logs = False  # The logs may become part of the state.

    def on_train_begin(self, logs: Logs = None) -> None:
        """Count batches from 0, as a new worker does."""
        self._batches = 0

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        """Commit, if it is time."""
        self._batches += 1
        if self._batches % self.batches_per_commit == 0:
            for updater in self._updaters():
                updater.record_batch(batch, logs)
            self.state.commit()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        """Commit."""
        for updater in self._updaters():
            updater.record_epoch(epoch)
        self.state.commit()

    def _updaters(self) -> list[_Updater]:
        """Return the update callbacks of this `fit`.

        They may come later in its list of callbacks, so a commit calls them first.
        """
        known = vars(self.state).get("_updaters", {}).values()
        return [each for each in known if each.params is self.params]


class _Updater(Callback):
    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state

    def on_train_begin(self, logs: Logs = None) -> None:
        vars(self.state).setdefault("_updaters", {})[type(self)] = self

    def record_batch(self, batch: int, logs: Logs) -> None:
        """Record the end of a batch. A repeated call changes nothing."""

    def record_epoch(self, epoch: int) -> None:
        """Record the end of an epoch. A repeated call changes nothing."""


class UpdateBatchStateCallback(_Updater):
    """Keeps the index of the last finished batch in `state.batch`, and resumes an epoch after it.

    The earlier batches are read again, but not trained on. Callbacks are still called for them,
    with the logs of the last trained batch.
    """

    def __init__(self, state: Any) -> None:
        super().__init__(state)
        self._finished = 0
        self._has_trained = False
        self._old_logs: dict[str, Any] = {}
        self._supports_tf_logs = False

    def on_train_begin(self, logs: Logs = None) -> None:
        """Restore the `train_function` that an interrupted `fit` may have left replaced."""
        super().on_train_begin(logs)
        if isinstance(self.model.train_function, _SkippedStep):
            self.model.train_function = self.model.train_function.step

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        """Find how much of the epoch is done."""
        old_logs = getattr(self.state, "_batch_logs", None)
        # `state.batch` is 0 both before and after batch 0. Only the logs tell which.
        has_begun = self.state.batch > 0 or old_logs is not None
        # In graph mode `fit` keeps its own reference to the step, so the whole epoch is repeated.
        can_skip = backend.global_variables() is None
        self._finished = self.state.batch + 1 if has_begun and can_skip else 0
        self._has_trained = False
        self._old_logs = old_logs or {"loss": 0.0}

    def on_batch_begin(self, batch: int, logs: Logs = None) -> None:
        """Make `fit` skip a batch that is done."""
        if batch < self._finished:
            self.model.train_function = _SkippedStep(self.model, self._old_logs)
        else:
            self._has_trained = True

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        """Set `state.batch`."""
        self.record_batch(batch, logs)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        """Set `state.batch` to 0."""
        if logs is not None and self._finished and not self._has_trained:
            logs.update(self._old_logs)  # The metrics have seen no batch.
        self.record_epoch(epoch)

    def record_batch(self, batch: int, logs: Logs) -> None:
        """Set `state.batch`, unless the batch was skipped."""
        if batch >= self._finished:
            self.state.batch = batch
            self._keep_logs(dict(logs or {}))

    def record_epoch(self, epoch: int) -> None:
        """Set `state.batch` to 0."""
        self.state.batch = 0
        self._keep_logs(None)

    def _keep_logs(self, logs: Logs) -> None:
        if hasattr(self.state, "_batch_logs"):  # Only a Keras state synchronizes the logs.
            self.state._batch_logs = logs


class UpdateEpochStateCallback(_Updater):
    """Counts the finished epochs in `state.epoch`.

    Pass `fit` either `epochs=total - state.epoch`, or `epochs=total, initial_epoch=state.epoch`.
    """

    def __init__(self, state: Any) -> None:
        super().__init__(state)
        self.initial_epoch = state.epoch
        self._is_first = True

    def on_train_begin(self, logs: Logs = None) -> None:
        """Note how many epochs came before this `fit`."""
        super().on_train_begin(logs)
        self.initial_epoch, self._is_first = self.state.epoch, True

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        """Detect whether `fit` was given `initial_epoch`, and so counts earlier epochs itself."""
        if self._is_first and epoch == self.initial_epoch:
            self.initial_epoch = 0
        self._is_first = False

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        """Set `state.epoch`."""
        self.record_epoch(epoch)

    def record_epoch(self, epoch: int) -> None:
        """Set `state.epoch`."""
        self.state.epoch = self.initial_epoch + epoch + 1


class _SkippedStep:
    """Takes the place of a model's `train_function` for one call."""

    def __init__(self, model: Any, logs: dict[str, Any]) -> None:
        self.step = model.train_function
        self._model = model
        self._logs = logs

    def __call__(self, *arguments: Any) -> Any:
        self._model.train_function = self.step
        return backend.skip_step(self._model, arguments, dict(self._logs))
