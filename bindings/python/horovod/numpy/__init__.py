"""Collectives on NumPy arrays, for programs that use no framework.

    import horovod.numpy as hvd

    hvd.init()
    total = hvd.allreduce(counts, op=hvd.Sum)

A result has the type of its input. Allgather, broadcast, alltoall, send and recv take every type
that holds no Python objects. The reductions take booleans, integers, floats and complex numbers.
"""

from horovod.common import exports
from horovod.common.exceptions import HorovodInternalError
from horovod.common.exports import *  # noqa: F403
from horovod.common.objects import allgather_object, broadcast_object
from horovod.common.waiting import barrier, join, poll
from horovod.numpy import collectives
from horovod.numpy.collectives import *  # noqa: F403
from horovod.numpy.compression import Compression
from horovod.numpy.operations import synchronize

__all__ = ["Compression", "HorovodInternalError", "allgather_object", "broadcast_object"]
__all__ += ["barrier", "join", "poll", "synchronize"]
__all__ += collectives.__all__
__all__ += exports.__all__
