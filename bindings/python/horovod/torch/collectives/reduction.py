"""An allreduce of any number of tensors, and its derivative."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from horovod import _native
from horovod.common.layout import cross_rank, is_homogeneous
from horovod.common.objects import allgather_object
from horovod.common.process_sets import ProcessSet, place_in
from horovod.common.reduce_ops import Adasum, Average, Max, Min, Product, Sum, check_adasum
from horovod.torch.buffers import dense, describe, needs_gradient, new_output, restore, write_back
from horovod.torch.collectives.launch import Call, gather, map_gradients, mark_integers


class Recipe(NamedTuple):
    """How tensors are combined, and among whom."""

    op: int
    prescale: float
    postscale: float
    process_set: ProcessSet

    def allreduce(
        self, scope: str, name: str | None, tensors: Sequence[Tensor], in_place: bool = False
    ) -> Call:
        """Return the call, whose value is a tuple."""
        sources = [dense(tensor) for tensor in tensors]
        if self.op == Adasum:
            check_adasum(self.process_set, not all(source.is_cpu for source in sources))
        outputs = sources if in_place else list(map(new_output, tensors, sources))
        dtypes = [tensor.dtype for tensor in tensors]

        def finish() -> tuple[Tensor, ...]:
            if in_place:
                return tuple(map(write_back, tensors, outputs))
            return tuple(map(restore, outputs, dtypes))

        buffers = list(map(describe, sources, outputs))
        return Call(_native.allreduce, buffers, finish, scope, name, self.process_set, self[:3])


def reduce_differentiably(
    recipe: Recipe, scope: str, name: str | None, tensors: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """Run an allreduce that autograd sees, if it has to."""
    if any(map(needs_gradient, tensors)):
        return tuple(_Allreduce.apply(recipe, scope, name, *tensors))
    return tuple(recipe.allreduce(scope, name, tensors).run())


class _Allreduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: Recipe, scope: str, name: str | None, *tensors: Tensor) -> Any:
        ctx.recipe, ctx.scope = recipe, scope
        outputs = recipe.allreduce(scope, name, tensors).run()
        mark_integers(ctx, outputs)
        if recipe.op not in (Sum, Average):
            ctx.save_for_backward(*(each for each, smooth in zip(tensors, ctx.is_smooth) if smooth))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        recipe: Recipe = ctx.recipe

        def transform(incoming: list[Tensor]) -> Sequence[Tensor]:
            if recipe.op in (Sum, Average):
                return reduce_differentiably(recipe, ctx.scope, None, incoming)
            if torch.is_grad_enabled():
                raise NotImplementedError(
                    "Only Sum and Average have a second derivative; leave out create_graph=True"
                )
            totals = (
                Recipe(Sum, 1, 1, recipe.process_set).allreduce(ctx.scope, None, incoming).run()
            )
            return [_pull_back(recipe, *pair) for pair in zip(ctx.saved_tensors, totals)]

        return (None, None, None, *map_gradients(ctx, gradients, transform))


def _pull_back(recipe: Recipe, own_input: Tensor, gradient: Tensor) -> Tensor:
    """Differentiate a reduction that is not linear, by doing it again with all ranks' inputs."""
    (inputs,) = gather("allgather", None, [own_input.unsqueeze(0)], recipe.process_set).run()
    # Old versions of PyTorch cannot do this in 16 bits.
    wide = inputs.to(torch.promote_types(inputs.dtype, torch.float32)).requires_grad_()
    with torch.enable_grad():
        terms = _average_within_hosts(wide) if recipe.op == Adasum and not wide.is_cpu else wide
        result = recipe.postscale * _combine(recipe.op, recipe.prescale * terms)
    (of_all,) = torch.autograd.grad(result, wide, gradient.to(wide.dtype))
    own: Tensor = of_all[place_in(recipe.process_set)[0]]
    return own.to(own_input.dtype)


def _average_within_hosts(inputs: Tensor) -> Tensor:
    if not is_homogeneous():
        raise NotImplementedError(
            "On GPUs, Adasum has a gradient only if every host has as many ranks"
        )
    by_host: dict[int, list[Tensor]] = {}
    for host, row in zip(allgather_object(cross_rank()), inputs):
        by_host.setdefault(host, []).append(row)
    return torch.stack([torch.stack(by_host[host]).mean(0) for host in sorted(by_host)])


def _combine(op: int, inputs: Tensor) -> Tensor:
    if op == Min:
        return inputs.amin(0)
    if op == Max:
        return inputs.amax(0)
    if op == Product:
        return inputs.prod(0)
    if len(inputs) == 1:
        return inputs[0]
    a, b = (_combine(op, half) for half in inputs.chunk(2))
    ab, aa, bb = (a * b).sum(), (a * a).sum(), (b * b).sum()
    return (1 - ab / (2 * aa) if aa > 0 else 1) * a + (1 - ab / (2 * bb) if bb > 0 else 1) * b
