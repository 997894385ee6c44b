"""Re-exports the callbacks for `fit`."""

from horovod._keras.callbacks.broadcast import BroadcastGlobalVariablesCallback
from horovod._keras.callbacks.learning_rate import (
    LearningRateScheduleCallback,
    LearningRateWarmupCallback,
)
from horovod._keras.callbacks.metrics import BestModelCheckpoint, MetricAverageCallback

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]
