"""Copies one rank's tensor to all ranks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from horovod import _native
from horovod.common.layout import rank
from horovod.common.process_sets import ProcessSet, check_process_set, global_process_set
from horovod.torch.buffers import dense, describe, needs_gradient, new_output, write_back
from horovod.torch.collectives.allreduce import allreduce

_SCOPE = "broadcast"


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Return a copy of the root's tensor.

    The gradient is the average incoming gradient on the root, and zero elsewhere.

    Args:
        tensor: Has the same shape and type on every rank.
        root_rank: The rank whose values everybody gets.
        name: Matches the call with those of other ranks. Unnamed calls match by their order.
        process_set: The ranks that take part.

    Raises:
        HorovodInternalError: The ranks disagree on the call, or the job has ended.
    """
    check_process_set(process_set)
    if needs_gradient(tensor):
        output: Tensor = _Broadcast.apply(tensor, root_rank, name)
        return output
    source = dense(tensor)
    output = new_output(tensor, source)
    _native.broadcast((describe(source, output),), None, _SCOPE, name, root_rank)
    return output


def broadcast_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Like `broadcast`, but overwrite and return `tensor`. Autograd does not see it."""
    check_process_set(process_set)
    source = dense(tensor)
    _native.broadcast((describe(source, source),), None, _SCOPE, name, root_rank)
    return write_back(tensor, source)


def broadcast_async(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start a `broadcast` and return its handle. Leave `tensor` unchanged until `synchronize`."""
    check_process_set(process_set)
    source = dense(tensor)
    output = new_output(tensor, source)
    buffers = (describe(source, output),)
    return _native.broadcast(buffers, lambda: output, _SCOPE, name, root_rank)


def broadcast_async_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start a `broadcast_` and return its handle. Leave `tensor` alone until `synchronize`."""
    check_process_set(process_set)
    source = dense(tensor)
    buffers = (describe(source, source),)
    return _native.broadcast(buffers, lambda: write_back(tensor, source), _SCOPE, name, root_rank)


class _Broadcast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, root_rank: int, name: str | None) -> Tensor:
        ctx.root_rank = root_rank
        return broadcast(tensor, root_rank, name)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        average = allreduce(gradient)
        if rank() == ctx.root_rank:
            return average, None, None
        # Zeros that stay in the graph, so that all ranks take part in a second derivative too.
        return average.clone().zero_(), None, None
