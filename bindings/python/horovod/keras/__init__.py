"""Distributed training for Keras 2, and for Keras 3 on TensorFlow, PyTorch or JAX.

A script changes in a few lines:

    import horovod.keras as hvd

    hvd.init()
    model.compile(hvd.DistributedOptimizer(optimizer), loss)
    model.fit(share_of_data, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
"""

from horovod._keras import exports as _exports
from horovod._keras.exports import *  # noqa: F403
from horovod.common import exports as _common
from horovod.common.exports import *  # noqa: F403
from horovod.keras import callbacks, elastic
from horovod.keras.optimizer import DistributedOptimizer

__all__ = ["DistributedOptimizer", "callbacks", "elastic"]
__all__ += _exports.__all__
__all__ += _common.__all__
