"""Distributed training for MXNet 1.9.1.

A script changes in a few lines:

    import horovod.mxnet as hvd

    hvd.init()
    hvd.broadcast_parameters(net.collect_params(), root_rank=0)
    trainer = hvd.DistributedTrainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
"""

from horovod.common.exports import *  # noqa: F403
from horovod.mxnet import functions, mpi_ops
from horovod.mxnet.compression import Compression
from horovod.mxnet.functions import *  # noqa: F403
from horovod.mxnet.mpi_ops import *  # noqa: F403
from horovod.mxnet.optimizer import DistributedOptimizer, DistributedTrainer

__all__ = ["Compression", "DistributedOptimizer", "DistributedTrainer"]
__all__ += functions.__all__
__all__ += mpi_ops.__all__
