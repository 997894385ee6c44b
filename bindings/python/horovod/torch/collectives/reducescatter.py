"""Combines the tensors of all ranks, and leaves each rank its share of the rows."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from horovod import _native
from horovod.common.exceptions import PermanentHorovodInternalError
from horovod.common.process_sets import ProcessSet, global_process_set, place_in
from horovod.common.reduce_ops import Average, Sum
from horovod.common.shares import share_of
from horovod.torch.buffers import dense, describe, needs_gradient, restore
from horovod.torch.collectives.allgather import gather_differentiably
from horovod.torch.collectives.allreduce import Recipe
from horovod.torch.collectives.call import Call, as_group, map_gradients, mark_integers
from horovod.torch.compression import Compression, Compressor


def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """Return this rank's rows of what `allreduce` would give.

    Of d rows and n members, member r gets `d // n` consecutive ones, and one more if `r < d % n`.
    The gradient is the allgather of the incoming one, times both factors, and times n for `Sum`.

    Args:
        tensor: Has the same shape and type on every rank, and at least one dimension.
        name: Matches the call with those of other ranks. Unnamed calls match by their order.
        compression: Applied before the reduction, and undone after it.
        op: `Average` or `Sum`.
        process_set: The ranks that take part.
        prescale_factor: Multiplies each input.
        postscale_factor: Multiplies the result.

    Raises:
        HorovodInternalError: The ranks disagree on the call, or the job has ended.
    """
    recipe = Recipe(op, prescale_factor, postscale_factor, process_set)
    return _run(recipe, "reducescatter", name, (tensor,), compression)[0]


def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Start a `reducescatter` and return its handle. Leave `tensor` unchanged until it is done."""
    recipe = Recipe(op, prescale_factor, postscale_factor, process_set)
    return _call(recipe, "reducescatter", name, (tensor,)).of_one().start()


def grouped_reducescatter(
    tensors: Sequence[Tensor],
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    """Return a list with the `reducescatter` of each tensor, from one operation."""
    recipe = Recipe(op, prescale_factor, postscale_factor, process_set)
    return _run(recipe, "grouped_reducescatter", name, as_group(tensors), compression)


def grouped_reducescatter_async(
    tensors: Sequence[Tensor],
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Start a `grouped_reducescatter`, and return a handle that yields a tuple."""
    recipe = Recipe(op, prescale_factor, postscale_factor, process_set)
    return _call(recipe, "grouped_reducescatter", name, as_group(tensors)).start()


def _run(
    recipe: Recipe, scope: str, name: str | None, tensors: Sequence[Tensor], compression: Compressor
) -> list[Tensor]:
    pairs = [compression.compress(tensor) for tensor in tensors]
    inputs = [compressed for compressed, _ in pairs]
    if any(map(needs_gradient, inputs)):
        shares = _Reducescatter.apply(recipe, scope, name, *inputs)
    else:
        shares = _call(recipe, scope, name, inputs).run()
    return [compression.decompress(share, context) for share, (_, context) in zip(shares, pairs)]


def _call(recipe: Recipe, scope: str, name: str | None, tensors: Sequence[Tensor]) -> Call:
    if recipe.op not in (Average, Sum):
        raise PermanentHorovodInternalError(
            f"reducescatter only supports AVERAGE and SUM, but got op={recipe.op}; use allreduce"
        )
    position, members = place_in(recipe.process_set)

    def new_share(source: Tensor) -> Tensor:
        rows = share_of(len(source) if source.dim() else 0, position, members)
        return source.new_empty((len(rows), *source.shape[1:]))

    sources = [dense(tensor) for tensor in tensors]
    shares, dtypes = list(map(new_share, sources)), [tensor.dtype for tensor in tensors]
    return Call(
        _native.reducescatter,
        list(map(describe, sources, shares)),
        lambda: tuple(map(restore, shares, dtypes)),
        scope,
        name,
        recipe.process_set,
        recipe[:3],
    )


class _Reducescatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: Recipe, scope: str, name: str | None, *tensors: Tensor) -> Any:
        ctx.recipe = recipe
        shares = _call(recipe, scope, name, tensors).run()
        mark_integers(ctx, shares)
        return shares

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        op, prescale, postscale, process_set = ctx.recipe
        factor = prescale * postscale * (place_in(process_set)[1] if op == Sum else 1)

        def transform(incoming: list[Tensor]) -> Sequence[Tensor]:
            scaled = [gradient * factor for gradient in incoming]
            return gather_differentiably("allgather", None, scaled, process_set)

        return (None, None, None, *map_gradients(ctx, gradients, transform))
