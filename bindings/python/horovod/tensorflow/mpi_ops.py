"""Re-exports the operations and queries, under Horovod's module name. Nothing here uses MPI."""

from horovod.common import basics as _basics  # noqa: F401
from horovod.common import exports
from horovod.common.exports import *  # noqa: F403
from horovod.tensorflow.queries import (
    local_rank_op,
    local_size_op,
    process_set_included_op,
    rank_op,
    size_op,
)
from horovod.tensorflow.reductions import (
    allreduce,
    grouped_allreduce,
    grouped_reducescatter,
    reducescatter,
)
from horovod.tensorflow.transfers import allgather, alltoall, broadcast, grouped_allgather, join
from horovod.tensorflow.variables import broadcast_

__all__ = [
    "allgather",
    "allreduce",
    "alltoall",
    "broadcast",
    "broadcast_",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "join",
    "local_rank_op",
    "local_size_op",
    "process_set_included_op",
    "rank_op",
    "reducescatter",
    "size_op",
]
__all__ += exports.__all__
