"""The names that both Keras modules have. It only re-exports."""

from horovod._keras.backends import backend as _backend
from horovod._keras.collectives import (
    allgather,
    allreduce,
    broadcast,
    broadcast_global_variables,
    reducescatter,
)
from horovod._keras.optimizer.public import PartialDistributedOptimizer
from horovod._keras.saving import load_model
from horovod.common import exports as _common
from horovod.common.exports import *  # noqa: F403

Compression = _backend.compression

__all__ = [
    "Compression",
    "PartialDistributedOptimizer",
    "allgather",
    "allreduce",
    "broadcast",
    "broadcast_global_variables",
    "load_model",
    "reducescatter",
]
__all__ += _common.__all__
