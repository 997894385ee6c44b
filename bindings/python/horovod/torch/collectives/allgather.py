"""Joins the tensors of all ranks along their first dimension."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from horovod import _native
from horovod.common.layout import rank
from horovod.common.process_sets import ProcessSet, check_process_set, global_process_set
from horovod.torch.buffers import adopt, dense, describe, needs_gradient
from horovod.torch.collectives.allreduce import allreduce

_SCOPE = "allgather"


def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Return the tensors of all ranks, joined along the first dimension in rank order.

    The gradient is this rank's rows of the average incoming gradient.

    Args:
        tensor: Has the same type on every rank, and the same shape but for the first dimension.
        name: Matches the call with those of other ranks. Unnamed calls match by their order.
        process_set: The ranks that take part.

    Raises:
        IndexError: The tensor has no dimensions.
        HorovodInternalError: The ranks disagree on the call, or the job has ended.
    """
    check_process_set(process_set)
    if needs_gradient(tensor):
        output: Tensor = _Allgather.apply(tensor, name)
        return output
    source = dense(tensor)
    if source.dim() == 0:
        raise IndexError("allgather cannot join a rank-zero tensor; pass tensor.reshape(1)")
    (result,) = _native.allgather((describe(source, source),), None, _SCOPE, name)
    return adopt(result, source.dtype)


def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Start an `allgather` and return its handle. Leave `tensor` unchanged until `synchronize`."""
    check_process_set(process_set)
    source = dense(tensor)
    dtype = source.dtype
    buffers = (describe(source, source),)
    return _native.allgather(buffers, lambda result: adopt(result, dtype), _SCOPE, name)


class _Allgather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, name: str | None) -> Tensor:
        output = allgather(tensor, name)
        ctx.rows = len(tensor)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        rows_by_rank = allgather(torch.tensor([ctx.rows], device="cpu"))
        first_row = int(rows_by_rank[: rank()].sum())
        return allreduce(gradient).narrow(0, first_row, ctx.rows), None
