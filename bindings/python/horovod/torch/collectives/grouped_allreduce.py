"""Allreduces several tensors as one operation, which starts when every rank has them all."""

from __future__ import annotations

from typing import Sequence

from torch import Tensor

from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.common.reduce_ops import choose_op
from horovod.torch.collectives.launch import as_group
from horovod.torch.collectives.reduction import Recipe, reduce_differentiably
from horovod.torch.compression import Compression, Compressor

_SCOPE = "grouped_allreduce"


def grouped_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """Return a list with the `allreduce` of each tensor. Their shapes and types may differ."""
    recipe = Recipe(choose_op(op, average), prescale_factor, postscale_factor, process_set)
    pairs = [compression.compress(tensor) for tensor in as_group(tensors)]
    reduced = reduce_differentiably(recipe, _SCOPE, name, [compressed for compressed, _ in pairs])
    return [compression.decompress(each, context) for each, (_, context) in zip(reduced, pairs)]


def grouped_allreduce_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> tuple[Tensor, ...]:
    """Like `grouped_allreduce`, but overwrite and return the tensors. Autograd does not see it."""
    recipe = Recipe(choose_op(op, average), prescale_factor, postscale_factor, process_set)
    return tuple(recipe.allreduce(_SCOPE, name, as_group(tensors), in_place=True).run())


def grouped_allreduce_async(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start a `grouped_allreduce`, and return a handle that yields a tuple."""
    recipe = Recipe(choose_op(op, average), prescale_factor, postscale_factor, process_set)
    return recipe.allreduce(_SCOPE, name, as_group(tensors)).start()


def grouped_allreduce_async_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start a `grouped_allreduce_`, and return a handle that yields a tuple."""
    recipe = Recipe(choose_op(op, average), prescale_factor, postscale_factor, process_set)
    return recipe.allreduce(_SCOPE, name, as_group(tensors), in_place=True).start()
