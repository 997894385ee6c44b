"""Sums sparse tensors, by sending only their entries."""

from __future__ import annotations

import functools
from typing import Callable

import torch
from torch import Tensor

from horovod.common.exceptions import HorovodInternalError
from horovod.common.process_sets import ProcessSet, global_process_set, place_in
from horovod.common.reduce_ops import Average
from horovod.common.waiting import synchronize
from horovod.torch.buffers import new_sparse
from horovod.torch.collectives.call import Call, gather


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Start summing sparse COO tensors, and return a function that waits for the result.

    Each rank coalesces its tensor before sending it. The result may be uncoalesced.

    Args:
        tensor: Must have the same shape, type and number of sparse dimensions on every rank.
        name: Matches the call with those of other ranks. Unnamed calls match by their order.
        op: `Average` divides the values by the number of ranks. Any other value acts as `Sum`.
        process_set: The ranks that take part.
    """
    handle = sum_sparse(tensor, name, op, process_set).start()

    @functools.lru_cache(maxsize=None)
    def wait() -> Tensor:
        result: Tensor | None = synchronize(handle)
        if result is None:
            raise HorovodInternalError("This operation has failed, or Horovod has been shut down")
        return result

    return wait


def sum_sparse(tensor: Tensor, name: str | None, op: int, process_set: ProcessSet) -> Call:
    """Prepare the operation of `sparse_allreduce_async`."""
    if not getattr(tensor, "is_sparse", False):
        raise ValueError(
            "sparse_allreduce_async takes a sparse COO tensor; use allreduce for others"
        )
    entries, shape = tensor.detach().coalesce(), tensor.shape
    _, members = place_in(process_set)
    own_values = entries.values()
    # The third tensor is empty. It is sent only so that the library compares the ranks' shapes.
    parts = entries.indices().t(), own_values, own_values.new_empty((0, *shape), dtype=torch.uint8)
    call = gather("sparse_allreduce", name, parts, process_set)

    def finish(*results: object) -> Tensor:
        indices, values, _ = call.finish(*results)
        indices = indices.t()
        if op == Average:
            return _average(indices, values, shape, members)
        return new_sparse(indices, values, shape)

    return call._replace(finish=finish)


def _average(indices: Tensor, values: Tensor, shape: torch.Size, members: int) -> Tensor:
    dtype = values.dtype
    if values.is_complex() or (values.is_floating_point() and dtype is not torch.float16):
        return new_sparse(indices, values / members, shape)
    # Sum float16 and integers in a wider type before dividing, or small values would be lost.
    if dtype is torch.float16:
        total = new_sparse(indices, values.float(), shape).coalesce()
        return new_sparse(total.indices(), (total.values() / members).half(), shape)
    # Even int64 may overflow, so sum the quotients and the remainders separately.
    values = values.long()
    parts = torch.stack([values.div(members, rounding_mode="floor"), values % members], -1)
    total = new_sparse(indices, parts, torch.Size([*shape, 2])).coalesce()
    quotient, remainder = total.values().unbind(-1)
    floor = quotient + remainder.div(members, rounding_mode="floor")
    truncated = floor + ((floor < 0) & (remainder % members != 0))
    return new_sparse(total.indices(), truncated.to(dtype), shape)
