"""Callbacks that act on the metrics of an epoch."""

from __future__ import annotations

from typing import Any

import numpy as np

from horovod._keras.callbacks.base import Callback, Logs
from horovod._keras.library import keras
from horovod.common.objects import allgather_object


class MetricAverageCallback(Callback):
    """Replaces each metric of an epoch by its mean over the ranks. List it before their readers.

    Args:
        device: Has no effect.
    """

    def __init__(self, device: str = "") -> None:
        super().__init__()
        self.device = device
        self._supports_tf_logs = False  # It must change the very logs that other callbacks get.

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        """Average the logs in place. Values that are not numbers stay."""
        if logs is None:
            return
        arrays = {key: _as_array(logs[key]) for key in sorted(logs)}
        own = {key: array for key, array in arrays.items() if array.dtype.kind in "biuf"}
        of_ranks = allgather_object(own, "keras.metrics")
        for rank, theirs in enumerate(of_ranks):
            if theirs.keys() != of_ranks[0].keys():
                raise ValueError(
                    f"Every rank must log the same metrics, but rank 0 has {list(of_ranks[0])} "
                    f"and rank {rank} has {list(theirs)}"
                )
        for key in own:
            mean = np.mean([theirs[key] for theirs in of_ranks], axis=0, dtype=np.float64)
            logs[key] = mean if mean.ndim else float(mean)


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):  # type: ignore[misc]
    """A `ModelCheckpoint` that saves only the best model. Set its `filepath` before `fit`."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
    ) -> None:
        # Keras 3 checks the path at once.
        super().__init__(
            "unset.weights.h5" if save_weights_only else "unset.keras",
            monitor=monitor,
            verbose=verbose,
            save_best_only=True,
            save_weights_only=save_weights_only,
            mode=mode,
            save_freq=save_freq,
        )
        self.filepath: Any = None

    def on_train_begin(self, logs: Logs = None) -> None:
        """Fail now, and not after an epoch, if there is nowhere to save."""
        if self.filepath is None:
            raise ValueError("Set the filepath of BestModelCheckpoint before training")
        self.filepath = str(self.filepath)
        super().on_train_begin(logs)


def _as_array(value: Any) -> Any:
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
