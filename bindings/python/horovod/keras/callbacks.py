"""The callbacks for `fit`."""

from __future__ import annotations

from horovod._keras.callbacks import metrics
from horovod._keras.callbacks.broadcast import BroadcastGlobalVariablesCallback
from horovod._keras.callbacks.learning_rate import (
    LearningRateScheduleCallback,
    LearningRateWarmupCallback,
)
from horovod._keras.callbacks.metrics import MetricAverageCallback

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]


class BestModelCheckpoint(metrics.BestModelCheckpoint):
    """A `ModelCheckpoint` that saves only the best model. Set its `filepath` before `fit`.

    The arguments are those of Keras's `ModelCheckpoint`.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        mode: str = "auto",
        save_freq: str | int = "epoch",
    ) -> None:
        super().__init__(monitor, verbose, False, mode, save_freq)
