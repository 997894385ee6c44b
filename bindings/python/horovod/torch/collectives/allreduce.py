"""Allreduce: combines the tensors of all ranks, element by element.

A dense, real CPU tensor without a gradient takes the fast path, `_native.allreduce_plain`. Every
other call goes through `ReduceSpec.allreduce` below, which describes the tensors' memory to
`_native.allreduce`. Both end in `hvd_allreduce` of the C API.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from horovod import _native
from horovod.common.layout import cross_rank, is_homogeneous
from horovod.common.objects import allgather_object
from horovod.common.process_sets import ProcessSet, global_process_set, id_of, place_in
from horovod.common.reduce_ops import (
    Adasum,
    Average,
    Max,
    Min,
    Product,
    Sum,
    check_adasum,
    choose_op,
)
from horovod.torch.buffers import dense, describe, needs_gradient, new_output, restore, write_back
from horovod.torch.collectives.call import Call, as_group, gather, map_gradients, mark_integers
from horovod.torch.compiling import is_tracing, traceable
from horovod.torch.compression import Compression, Compressor, NoneCompressor

_SCOPE = "allreduce"
# Flags for the fast path. Each function calls it directly, since a shared helper would add 10%.
_TO_NEW, _IN_PLACE, _ASYNC, _ASYNC_IN_PLACE = range(4)
_GROUPED_SCOPE = "grouped_allreduce"


@traceable
def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Combine `tensor` over all ranks, and return the result as a new tensor.

    The result is `postscale_factor * op(prescale_factor * tensor)`. The call is differentiable for
    every `op`. Its backward pass is a collective too, so all ranks must run it.

    Args:
        tensor: Must have the same shape and type on every rank.
        average: Deprecated. True means `op=Average`, and False means `op=Sum`.
        name: Matches the call with those of other ranks. Unnamed calls match by their order.
        compression: Applied before the reduction, and undone after it.
        op: `Average` (the default), `Sum`, `Min`, `Max`, `Product` or `Adasum`.
        prescale_factor: Multiplies each input.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.

    Raises:
        HorovodInternalError: The ranks disagree on the call, or the job has ended.
    """
    op = choose_op(op, average)
    if compression is not NoneCompressor:
        compressed, context = compression.compress(tensor)
        reduced = allreduce(
            compressed,
            None,
            name,
            NoneCompressor,
            op,
            prescale_factor,
            postscale_factor,
            process_set,
        )
        restored: Tensor = compression.decompress(reduced, context)
        return restored
    if is_tracing():
        return _traced(tensor, name, op, prescale_factor, postscale_factor, process_set)
    if not needs_gradient(tensor):
        set_id = 0 if process_set is global_process_set else id_of(process_set)
        output: Tensor | None = _native.allreduce_plain(
            tensor, _TO_NEW, name, set_id, op, prescale_factor, postscale_factor
        )
        if output is not None:
            return output
    spec = ReduceSpec(op, prescale_factor, postscale_factor, process_set)
    return reduce_differentiably(spec, _SCOPE, name, (tensor,))[0]


@traceable
def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Like `allreduce`, but overwrite and return `tensor`. Autograd does not record it."""
    op = choose_op(op, average)
    if is_tracing():
        target = tensor.detach()
        target.copy_(_traced(target, name, op, prescale_factor, postscale_factor, process_set))
        return tensor
    set_id = 0 if process_set is global_process_set else id_of(process_set)
    output: Tensor | None = _native.allreduce_plain(
        tensor, _IN_PLACE, name, set_id, op, prescale_factor, postscale_factor
    )
    if output is not None:
        return output
    spec = ReduceSpec(op, prescale_factor, postscale_factor, process_set)
    spec.allreduce(_SCOPE, name, (tensor,), in_place=True).run()
    return tensor


def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start an `allreduce` and return its handle. Leave `tensor` unchanged until `synchronize`."""
    if op is None or average is not None:
        op = choose_op(op, average)
    set_id = 0 if process_set is global_process_set else id_of(process_set)
    handle: int | None = _native.allreduce_plain(
        tensor, _ASYNC, name, set_id, op, prescale_factor, postscale_factor
    )
    if handle is not None:
        return handle
    spec = ReduceSpec(op, prescale_factor, postscale_factor, process_set)
    return spec.allreduce(_SCOPE, name, (tensor,)).of_one().start()


def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start an `allreduce_` and return its handle. Do not use `tensor` until `synchronize`."""
    if op is None or average is not None:
        op = choose_op(op, average)
    set_id = 0 if process_set is global_process_set else id_of(process_set)
    handle: int | None = _native.allreduce_plain(
        tensor, _ASYNC_IN_PLACE, name, set_id, op, prescale_factor, postscale_factor
    )
    if handle is not None:
        return handle
    spec = ReduceSpec(op, prescale_factor, postscale_factor, process_set)
    return spec.allreduce(_SCOPE, name, (tensor,), in_place=True).of_one().start()


def _traced(tensor: Tensor, name: str | None, *spec: Any) -> Tensor:
    # Imported late, since defining an operator loads parts of the compiler.
    from horovod.torch.collectives.allreduce_operator import trace_allreduce

    return trace_allreduce(tensor, name, *spec)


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
    """Allreduce several tensors in one operation, and return a list of the results.

    The tensors may differ in shape and type. The other arguments are those of `allreduce`.
    """
    spec = ReduceSpec(choose_op(op, average), prescale_factor, postscale_factor, process_set)
    pairs = [compression.compress(tensor) for tensor in as_group(tensors)]
    reduced = reduce_differentiably(
        spec, _GROUPED_SCOPE, name, [compressed for compressed, _ in pairs]
    )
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
    """Like `grouped_allreduce`, but overwrite and return the tensors, unrecorded by autograd."""
    spec = ReduceSpec(choose_op(op, average), prescale_factor, postscale_factor, process_set)
    return tuple(spec.allreduce(_GROUPED_SCOPE, name, as_group(tensors), in_place=True).run())


def grouped_allreduce_async(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start a `grouped_allreduce` and return its handle, for which `synchronize` gives a tuple."""
    spec = ReduceSpec(choose_op(op, average), prescale_factor, postscale_factor, process_set)
    return spec.allreduce(_GROUPED_SCOPE, name, as_group(tensors)).start()


def grouped_allreduce_async_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start a `grouped_allreduce_` and return its handle, for which `synchronize` gives a tuple."""
    spec = ReduceSpec(choose_op(op, average), prescale_factor, postscale_factor, process_set)
    return spec.allreduce(_GROUPED_SCOPE, name, as_group(tensors), in_place=True).start()


class ReduceSpec(NamedTuple):
    """The options of a reduction."""

    op: int
    prescale: float
    postscale: float
    process_set: ProcessSet

    def allreduce(
        self, scope: str, name: str | None, tensors: Sequence[Tensor], in_place: bool = False
    ) -> Call:
        """Prepare an allreduce of `tensors`, whose result is a tuple."""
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
    spec: ReduceSpec, scope: str, name: str | None, tensors: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """Run an allreduce, through autograd if any input needs a gradient."""
    if any(map(needs_gradient, tensors)):
        return tuple(_Allreduce.apply(spec, scope, name, *tensors))
    return tuple(spec.allreduce(scope, name, tensors).run())


class _Allreduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spec: ReduceSpec, scope: str, name: str | None, *tensors: Tensor) -> Any:
        ctx.spec, ctx.scope = spec, scope
        outputs = spec.allreduce(scope, name, tensors).run()
        mark_integers(ctx, outputs)
        if spec.op not in (Sum, Average):
            ctx.save_for_backward(
                *(
                    each
                    for each, differentiable in zip(tensors, ctx.is_differentiable)
                    if differentiable
                )
            )
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        spec: ReduceSpec = ctx.spec

        def transform(incoming: list[Tensor]) -> Sequence[Tensor]:
            if spec.op in (Sum, Average):
                return reduce_differentiably(spec, ctx.scope, None, incoming)
            if torch.is_grad_enabled():
                raise NotImplementedError(
                    "Only Sum and Average have a second derivative; leave out create_graph=True"
                )
            totals = (
                ReduceSpec(Sum, 1, 1, spec.process_set).allreduce(ctx.scope, None, incoming).run()
            )
            return [_nonlinear_gradient(spec, *pair) for pair in zip(ctx.saved_tensors, totals)]

        return (None, None, None, *map_gradients(ctx, gradients, transform))


def _nonlinear_gradient(spec: ReduceSpec, own_input: Tensor, gradient: Tensor) -> Tensor:
    """Differentiate a nonlinear reduction by repeating it locally on all ranks' inputs."""
    (inputs,) = gather("allgather", None, [own_input.unsqueeze(0)], spec.process_set).run()
    # Old versions of PyTorch cannot do this in 16 bits.
    wide = inputs.to(torch.promote_types(inputs.dtype, torch.float32)).requires_grad_()
    with torch.enable_grad():
        terms = _average_within_hosts(wide) if spec.op == Adasum and not wide.is_cpu else wide
        result = spec.postscale * _combine(spec.op, spec.prescale * terms)
    (of_all,) = torch.autograd.grad(result, wide, gradient.to(wide.dtype))
    own: Tensor = of_all[place_in(spec.process_set)[0]]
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
