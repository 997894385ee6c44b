"""What both Keras modules add to the names of every framework. It only re-exports."""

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
