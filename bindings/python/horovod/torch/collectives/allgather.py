"""Allgather: concatenates the tensors of all ranks along their first dimension."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from horovod.common.process_sets import ProcessSet, global_process_set, place_in
from horovod.common.reduce_ops import Average
from horovod.torch.buffers import needs_gradient
from horovod.torch.collectives.allreduce import ReduceSpec, reduce_differentiably
from horovod.torch.collectives.call import as_group, gather, map_gradients, mark_integers


def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Return the tensors of all ranks, concatenated along the first dimension in rank order.

    In backward, the input's gradient is this rank's rows of the average output gradient.

    Args:
        tensor: Must have the same type on every rank, and the same shape apart from the first
            dimension.
        name: Matches the call with those of other ranks. Unnamed calls match by their order.
        process_set: The ranks that take part.

    Raises:
        IndexError: The tensor has no dimensions.
        HorovodInternalError: The ranks disagree on the call, or the job has ended.
    """
    return gather_differentiably("allgather", name, (tensor,), process_set)[0]


def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Start an `allgather` and return its handle. Leave `tensor` unchanged until `synchronize`."""
    return gather("allgather", name, (tensor,), process_set).of_one().start()


def grouped_allgather(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> tuple[Tensor, ...]:
    """Allgather several tensors in one operation, and return a tuple. See `allgather`."""
    return gather_differentiably("grouped_allgather", name, as_group(tensors), process_set)


def grouped_allgather_async(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Start a `grouped_allgather` and return its handle, for which `synchronize` gives a tuple."""
    return gather("grouped_allgather", name, as_group(tensors), process_set).start()


def gather_differentiably(
    scope: str, name: str | None, tensors: Sequence[Tensor], process_set: ProcessSet
) -> tuple[Tensor, ...]:
    """Run an allgather, through autograd if any input needs a gradient."""
    if any(isinstance(tensor, Tensor) and tensor.dim() == 0 for tensor in tensors):
        raise IndexError("allgather cannot join a rank-zero tensor; pass tensor.reshape(1)")
    if any(map(needs_gradient, tensors)):
        return tuple(_Allgather.apply(scope, name, process_set, *tensors))
    return tuple(gather(scope, name, tensors, process_set).run())


class _Allgather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, scope: str, name: str | None, process_set: ProcessSet, *tensors: Tensor
    ) -> Any:
        outputs = gather(scope, name, tensors, process_set).run()
        mark_integers(ctx, outputs)
        ctx.process_set = process_set
        ctx.rows = [
            len(each)
            for each, differentiable in zip(tensors, ctx.is_differentiable)
            if differentiable
        ]
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        def transform(incoming: list[Tensor]) -> list[Tensor]:
            rows_by_rank = allgather(torch.tensor([ctx.rows], device="cpu"), None, ctx.process_set)
            first_rows = rows_by_rank[: place_in(ctx.process_set)[0]].sum(0).tolist()
            spec = ReduceSpec(Average, 1, 1, ctx.process_set)
            averages = reduce_differentiably(spec, "allreduce", None, incoming)
            return [
                average.narrow(0, first, rows)
                for average, first, rows in zip(averages, first_rows, ctx.rows)
            ]

        return (None, None, None, *map_gradients(ctx, gradients, transform))
