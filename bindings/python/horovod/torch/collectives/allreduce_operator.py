"""Allreduce as a PyTorch operator, which torch.compile can keep inside a graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType

from horovod import _native
from horovod.common.process_sets import ProcessSet, id_of
from horovod.common.reduce_ops import Adasum, Average, Sum
from horovod.torch.buffers import dense, describe, needs_gradient, restore
from horovod.torch.collectives.allreduce import ReduceSpec, reduce_differentiably
from horovod.torch.compiling import eager

_SCOPE = "allreduce"


def trace_allreduce(
    tensor: Tensor,
    name: str | None,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
) -> Tensor:
    """Add an allreduce to the graph, or break the graph if the operator does not support it."""
    if op == Adasum or (op not in (Sum, Average) and needs_gradient(tensor)):
        return _outside_graph(tensor, name, op, prescale, postscale, process_set)
    result: Tensor = _operator(tensor, name, op, prescale, postscale, id_of(process_set))
    return result


@eager
def _outside_graph(tensor: Tensor, name: str | None, *spec: Any) -> Tensor:
    return reduce_differentiably(ReduceSpec(*spec), _SCOPE, name, (tensor,))[0]


@torch.library.custom_op(
    "horovod::allreduce",
    mutates_args=(),
    tags=(torch.Tag.cudagraph_unsafe,),  # Replaying a CUDA graph would skip negotiation.
    schema="(Tensor tensor, str? name, int op, float prescale, float postscale, int set) -> Tensor",
)
def _operator(
    tensor: Tensor, name: str | None, op: int, prescale: float, postscale: float, set_id: int
) -> Tensor:
    source = dense(tensor)
    output = source.new_empty(source.shape)
    buffers = (describe(source, output),)
    _native.allreduce(buffers, None, _SCOPE, name, set_id, op, prescale, postscale)
    return restore(output, tensor.dtype)


def _fake(tensor: Tensor, *_: object) -> Tensor:
    return tensor.new_empty(tensor.shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.spec = inputs[2:]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return _operator(gradient, None, *ctx.spec), None, None, None, None, None


_operator.register_fake(_fake)
_operator.register_autograd(_backward, setup_context=_remember)
_operator.register_effect(EffectType.ORDERED)
