"""Distributed training for TensorFlow.

A script changes in a few lines:

    import horovod.tensorflow as hvd

    hvd.init()
    gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
    hvd.broadcast_variables(model.variables, root_rank=0)
"""

from typing import Any

# Imported first, so that a TensorFlow that is too old gets a clear error.
from horovod.tensorflow import library  # noqa: F401  # isort: skip

from horovod._keras import batch_norm as _batch_norm
from horovod.common.exports import *  # noqa: F403
from horovod.common.util import gpu_available
from horovod.tensorflow import derivatives, elastic, functions, mpi_ops
from horovod.tensorflow.compression import Compression
from horovod.tensorflow.functions import *  # noqa: F403
from horovod.tensorflow.mpi_ops import *  # noqa: F403
from horovod.tensorflow.optimizer import DistributedOptimizer
from horovod.tensorflow.tape import DistributedGradientTape, PartialDistributedGradientTape
from horovod.tensorflow.util import _executing_eagerly  # noqa: F401
from horovod.tensorflow.variables import BroadcastGlobalVariablesHook, broadcast_global_variables

__all__ = [
    "BroadcastGlobalVariablesHook",
    "Compression",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "PartialDistributedGradientTape",
    "SyncBatchNormalization",  # noqa: F405
    "broadcast_global_variables",
    "elastic",
    "gpu_available",
]
__all__ += functions.__all__
__all__ += mpi_ops.__all__

derivatives.register()
_batch_norm.install()


def __getattr__(name: str) -> Any:
    # Imported on first use, so that TensorFlow 1 programs do not depend on the installed Keras.
    if name != "SyncBatchNormalization":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from horovod.tensorflow.sync_batch_norm import SyncBatchNormalization

    return SyncBatchNormalization
