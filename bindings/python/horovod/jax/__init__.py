"""Distributed training for JAX.

A script changes in a few lines:

    import horovod.jax as hvd

    hvd.init()
    params = hvd.broadcast(params, root_rank=0)
    optimizer = hvd.DistributedOptimizer(optax.adam(1e-3))

The collectives take pytrees, and work under `jit`, `grad`, `vmap` and `scan`.
"""

from horovod.common import exports
from horovod.common.exceptions import HorovodInternalError
from horovod.common.exports import *  # noqa: F403
from horovod.jax import collectives
from horovod.jax.collectives import *  # noqa: F403
from horovod.jax.job import (
    add_process_set,
    allgather_object,
    broadcast_object,
    init,
    join,
    remove_process_set,
    shutdown,
)
from horovod.jax.optimizer import DistributedOptimizer
from horovod.numpy.compression import Compression

__all__ = ["Compression", "DistributedOptimizer", "HorovodInternalError"]
__all__ += ["allgather_object", "broadcast_object", "join"]
__all__ += ["add_process_set", "init", "remove_process_set", "shutdown"]
__all__ += collectives.__all__
__all__ += exports.__all__
