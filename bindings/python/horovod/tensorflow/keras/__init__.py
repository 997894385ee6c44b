"""Distributed training for `tf.keras`. It differs from `horovod.keras` only in two signatures."""

from horovod._keras import exports as _exports
from horovod._keras.exports import *  # noqa: F403
from horovod._keras.optimizer.wrapping import DistributedOptimizer
from horovod.common import exports as _common
from horovod.common.exports import *  # noqa: F403
from horovod.tensorflow.keras import callbacks, elastic

__all__ = ["DistributedOptimizer", "callbacks", "elastic"]
__all__ += _exports.__all__
__all__ += _common.__all__
