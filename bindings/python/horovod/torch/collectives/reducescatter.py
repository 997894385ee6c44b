"""Reducescatter: combines the tensors of all ranks, and gives each rank a share of the rows."""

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
from horovod.torch.collectives.allreduce import ReduceSpec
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
    """Combine `tensor` over all ranks, and return this rank's share of the rows.

    With d rows and n ranks, rank r gets `d // n` consecutive rows, and one more if `r < d % n`. In
    backward, the input's gradient is the allgather of the output gradients, multiplied by both
    factors, and for `Sum` also by n.

    Args:
        tensor: Must have the same shape and type on every rank, and at least one dimension.
        name: Matches the call with those of other ranks. Unnamed calls match by their order.
        compression: Applied before the reduction, and undone after it.
        op: `Average` or `Sum`.
        process_set: The ranks that take part.
        prescale_factor: Multiplies each input.
        postscale_factor: Multiplies the result.

    Raises:
        HorovodInternalError: The ranks disagree on the call, or the job has ended.
    """
    spec = ReduceSpec(op, prescale_factor, postscale_factor, process_set)
    return _run(spec, "reducescatter", name, (tensor,), compression)[0]


def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Start a `reducescatter` and return its handle. Leave `tensor` unchanged until it is done."""
    spec = ReduceSpec(op, prescale_factor, postscale_factor, process_set)
    return _call(spec, "reducescatter", name, (tensor,)).of_one().start()


def grouped_reducescatter(
    tensors: Sequence[Tensor],
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    """Reducescatter several tensors in one operation, and return a list. See `reducescatter`."""
    spec = ReduceSpec(op, prescale_factor, postscale_factor, process_set)
    return _run(spec, "grouped_reducescatter", name, as_group(tensors), compression)


def grouped_reducescatter_async(
    tensors: Sequence[Tensor],
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Start a `grouped_reducescatter` and return its handle. `synchronize` gives a tuple."""
    spec = ReduceSpec(op, prescale_factor, postscale_factor, process_set)
    return _call(spec, "grouped_reducescatter", name, as_group(tensors)).start()


def _run(
    spec: ReduceSpec,
    scope: str,
    name: str | None,
    tensors: Sequence[Tensor],
    compression: Compressor,
) -> list[Tensor]:
    pairs = [compression.compress(tensor) for tensor in tensors]
    inputs = [compressed for compressed, _ in pairs]
    if any(map(needs_gradient, inputs)):
        shares = _Reducescatter.apply(spec, scope, name, *inputs)
    else:
        shares = _call(spec, scope, name, inputs).run()
    return [compression.decompress(share, context) for share, (_, context) in zip(shares, pairs)]


def _call(spec: ReduceSpec, scope: str, name: str | None, tensors: Sequence[Tensor]) -> Call:
    if spec.op not in (Average, Sum):
        raise PermanentHorovodInternalError(
            f"reducescatter only supports AVERAGE and SUM, but got op={spec.op}; use allreduce"
        )
    position, members = place_in(spec.process_set)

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
        spec.process_set,
        spec[:3],
    )


class _Reducescatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spec: ReduceSpec, scope: str, name: str | None, *tensors: Tensor) -> Any:
        ctx.spec = spec
        shares = _call(spec, scope, name, tensors).run()
        mark_integers(ctx, shares)
        return shares

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        op, prescale, postscale, process_set = ctx.spec
        factor = prescale * postscale * (place_in(process_set)[1] if op == Sum else 1)

        def transform(incoming: list[Tensor]) -> Sequence[Tensor]:
            scaled = [gradient * factor for gradient in incoming]
            return gather_differentiably("allgather", None, scaled, process_set)

        return (None, None, None, *map_gradients(ctx, gradients, transform))
