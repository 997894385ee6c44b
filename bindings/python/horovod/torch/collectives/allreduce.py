"""Combines the tensors of all ranks, element by element."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from horovod import _native
from horovod.common.process_sets import ProcessSet, check_process_set, global_process_set
from horovod.common.reduce_ops import choose_op
from horovod.torch.buffers import dense, describe, needs_gradient, new_output, write_back
from horovod.torch.compression import Compression, Compressor, NoneCompressor

_SCOPE = "allreduce"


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
    """Return `postscale_factor * op(prescale_factor * tensor)` over all ranks, as a new tensor.

    The gradient is the same allreduce of the incoming gradient.

    Args:
        tensor: Has the same shape and type on every rank.
        average: Deprecated. True is `op=Average`, and False is `op=Sum`.
        name: Matches the call with those of other ranks. Unnamed calls match by their order.
        compression: Applied before the reduction, and undone after it.
        op: `Average` (the default), `Sum`, `Min`, `Max` or `Product`.
        prescale_factor: Multiplies each input.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.

    Raises:
        HorovodInternalError: The ranks disagree on the call, or the job has ended.
    """
    check_process_set(process_set)
    op = choose_op(op, average)
    if compression is NoneCompressor:
        return _allreduce(tensor, name, op, prescale_factor, postscale_factor)
    compressed, context = compression.compress(tensor)
    reduced = _allreduce(compressed, name, op, prescale_factor, postscale_factor)
    return compression.decompress(reduced, context)


def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Like `allreduce`, but overwrite and return `tensor`. Autograd does not see it."""
    check_process_set(process_set)
    op = choose_op(op, average)
    source = dense(tensor)
    buffers = (describe(source, source),)
    _native.allreduce(buffers, None, _SCOPE, name, op, prescale_factor, postscale_factor)
    return write_back(tensor, source)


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
    check_process_set(process_set)
    op = choose_op(op, average)
    source = dense(tensor)
    output = new_output(tensor, source)
    buffers = (describe(source, output),)
    return _native.allreduce(
        buffers, lambda: output, _SCOPE, name, op, prescale_factor, postscale_factor
    )


def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start an `allreduce_` and return its handle. Leave `tensor` alone until `synchronize`."""
    check_process_set(process_set)
    op = choose_op(op, average)
    source = dense(tensor)
    buffers = (describe(source, source),)
    return _native.allreduce(
        buffers,
        lambda: write_back(tensor, source),
        _SCOPE,
        name,
        op,
        prescale_factor,
        postscale_factor,
    )


def _allreduce(
    tensor: Tensor, name: str | None, op: int, prescale: float, postscale: float
) -> Tensor:
    if needs_gradient(tensor):
        output: Tensor = _Allreduce.apply(tensor, name, op, prescale, postscale)
        return output
    source = dense(tensor)
    output = new_output(tensor, source)
    _native.allreduce((describe(source, output),), None, _SCOPE, name, op, prescale, postscale)
    return output


class _Allreduce(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, name: str | None, op: int, prescale: float, postscale: float
    ) -> Tensor:
        ctx.reduction = op, prescale, postscale
        return _allreduce(tensor, name, op, prescale, postscale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        return _allreduce(gradient, None, *ctx.reduction), None, None, None, None
