"""The public names that both Keras modules have, beyond those of every framework."""

from horovod._keras import batch_norm as _batch_norm
from horovod._keras.backends import backend as _backend
from horovod._keras.collectives import (
    allgather,
    allgather_object,
    allreduce,
    barrier,
    broadcast,
    broadcast_global_variables,
    broadcast_object,
    join,
    reducescatter,
)
from horovod._keras.fitting import patch_fit as _patch_fit
from horovod._keras.library import keras as _keras
from horovod._keras.optimizer.wrapping import PartialDistributedOptimizer
from horovod._keras.saving import load_model

Compression = _backend.compression
"""The built-in compressors: `Compression.none`, `Compression.fp16` and `Compression.bf16`."""
_batch_norm.install()
_patch_fit(_keras)

__all__ = [
    "Compression",
    "PartialDistributedOptimizer",
    "allgather",
    "allgather_object",
    "allreduce",
    "barrier",
    "broadcast",
    "broadcast_global_variables",
    "broadcast_object",
    "join",
    "load_model",
    "reducescatter",
]
