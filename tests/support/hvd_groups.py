"""The default group of torch.distributed on the ranks of a shared job."""

import contextlib

import torch.distributed as dist

import horovod.torch as hvd
from horovod.common import process_sets


def join_world():
    """Returns the rank and the size. The group lasts as long as the job."""
    if not dist.is_initialized():
        dist.init_process_group("hvd")
    return dist.get_rank(), dist.get_world_size()


@contextlib.contextmanager
def leaving_no_sets():
    """Remove the process sets of subgroups, which would outlive the test in a shared job."""
    yield
    dist.barrier()
    for identifier in list(process_sets.list_process_sets())[1:]:
        hvd.remove_process_set(process_sets._registered[identifier])
