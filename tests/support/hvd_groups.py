"""The default group of torch.distributed on the ranks of a shared job."""

import torch.distributed as dist


def join_world():
    """Returns the rank and the size. The group lasts as long as the job."""
    if not dist.is_initialized():
        dist.init_process_group("hvd")
    return dist.get_rank(), dist.get_world_size()


# These have other names before PyTorch 2.13.
def all_gather_single(*arguments, **named):
    function = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return function(*arguments, **named)


def reduce_scatter_single(*arguments, **named):
    function = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return function(*arguments, **named)
