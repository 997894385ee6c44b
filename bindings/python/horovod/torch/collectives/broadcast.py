"""Broadcast: copies one rank's tensor to all ranks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from horovod import _native
from horovod.common.layout import rank
from horovod.common.process_sets import ProcessSet, global_process_set, id_of
from horovod.torch.buffers import dense, describe, needs_gradient, new_output, restore, write_back
from horovod.torch.collectives.allreduce import allreduce

_SCOPE = "broadcast"


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Return a copy of the root's tensor on every rank.

    In backward, the root's input gets the average output gradient, and the others get zero.

    Args:
        tensor: Must have the same shape and type on every rank.
        root_rank: The rank that sends, as numbered in the whole job, not in `process_set`.
        name: Matches the call with those of other ranks. Unnamed calls match by their order.
        process_set: The ranks that take part.

    Raises:
        HorovodInternalError: The ranks disagree on the call, or the job has ended.
    """
    if needs_gradient(tensor):
        output: Tensor = _Broadcast.apply(tensor, root_rank, name, process_set)
        return output
    source = dense(tensor)
    output = new_output(tensor, source)
    _native.broadcast(
        (describe(source, output),), None, _SCOPE, name, id_of(process_set), root_rank
    )
    return restore(output, tensor.dtype)


def broadcast_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Like `broadcast`, but overwrite and return `tensor`. Autograd does not record it."""
    source = dense(tensor)
    _native.broadcast(
        (describe(source, source),), None, _SCOPE, name, id_of(process_set), root_rank
    )
    return write_back(tensor, source)


def broadcast_async(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start a `broadcast` and return its handle. Leave `tensor` unchanged until `synchronize`."""
    source = dense(tensor)
    output, dtype = new_output(tensor, source), tensor.dtype
    buffers = (describe(source, output),)
    return _native.broadcast(
        buffers, lambda: restore(output, dtype), _SCOPE, name, id_of(process_set), root_rank
    )


def broadcast_async_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start a `broadcast_` and return its handle. Do not use `tensor` until `synchronize`."""
    source = dense(tensor)
    buffers = (describe(source, source),)
    return _native.broadcast(
        buffers, lambda: write_back(tensor, source), _SCOPE, name, id_of(process_set), root_rank
    )


class _Broadcast(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, root_rank: int, name: str | None, process_set: ProcessSet
    ) -> Tensor:
        ctx.root_rank, ctx.process_set = root_rank, process_set
        return broadcast(tensor, root_rank, name, process_set)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        average = allreduce(gradient, process_set=ctx.process_set)
        if rank() == ctx.root_rank:
            return average, None, None, None
        # Keep the zeros in the graph, so that all ranks take part in a second derivative too.
        return average.clone().zero_(), None, None, None
