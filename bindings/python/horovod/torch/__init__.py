"""Distributed training for PyTorch.

A script changes in a few lines:

    import horovod.torch as hvd

    hvd.init()
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
"""

from horovod.common.exports import *  # noqa: F403
from horovod.torch import compiling, distributed, elastic, functions, mpi_ops
from horovod.torch.buffers import empty_shared
from horovod.torch.compression import Compression
from horovod.torch.functions import *  # noqa: F403
from horovod.torch.mpi_ops import *  # noqa: F403
from horovod.torch.one_bit import OneBitAdam, OneBitLamb
from horovod.torch.optimizer import DistributedOptimizer
from horovod.torch.sharding.checkpoint import read_sharded_checkpoint
from horovod.torch.sharding.optimizer import ShardedOptimizer
from horovod.torch.sync_batch_norm import SyncBatchNorm

__all__ = ["Compression", "DistributedOptimizer", "SyncBatchNorm", "elastic"]
__all__ += ["OneBitAdam", "OneBitLamb", "empty_shared"]
__all__ += ["ShardedOptimizer", "read_sharded_checkpoint"]
__all__ += functions.__all__
__all__ += mpi_ops.__all__

distributed.register()
compiling.hide_package(globals()[name] for name in __all__)
