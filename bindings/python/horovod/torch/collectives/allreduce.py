"""Combines the tensors of all ranks, element by element."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from horovod import _native
from horovod.common.process_sets import ProcessSet, global_process_set, id_of
from horovod.common.reduce_ops import choose_op
from horovod.torch.buffers import needs_gradient
from horovod.torch.collectives.reduction import Recipe, reduce_differentiably
from horovod.torch.compiling import is_tracing, traceable
from horovod.torch.compression import Compression, Compressor, NoneCompressor

_SCOPE = "allreduce"
# Each function tries the extension's short way itself: a layer between would cost a tenth more.
_TO_NEW, _IN_PLACE, _ASYNC, _ASYNC_IN_PLACE = range(4)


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
    """Return `postscale_factor * op(prescale_factor * tensor)` over all ranks, as a new tensor.

    Its backward pass is collective too, and is the true derivative for every `op`.

    Args:
        tensor: Has the same shape and type on every rank.
        average: Deprecated. True is `op=Average`, and False is `op=Sum`.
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
    recipe = Recipe(op, prescale_factor, postscale_factor, process_set)
    return reduce_differentiably(recipe, _SCOPE, name, (tensor,))[0]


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
    """Like `allreduce`, but overwrite and return `tensor`. Autograd does not see it."""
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
    recipe = Recipe(op, prescale_factor, postscale_factor, process_set)
    recipe.allreduce(_SCOPE, name, (tensor,), in_place=True).run()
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
    op = choose_op(op, average)
    set_id = 0 if process_set is global_process_set else id_of(process_set)
    handle: int | None = _native.allreduce_plain(
        tensor, _ASYNC, name, set_id, op, prescale_factor, postscale_factor
    )
    if handle is not None:
        return handle
    recipe = Recipe(op, prescale_factor, postscale_factor, process_set)
    return recipe.allreduce(_SCOPE, name, (tensor,)).of_one().start()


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
    op = choose_op(op, average)
    set_id = 0 if process_set is global_process_set else id_of(process_set)
    handle: int | None = _native.allreduce_plain(
        tensor, _ASYNC_IN_PLACE, name, set_id, op, prescale_factor, postscale_factor
    )
    if handle is not None:
        return handle
    recipe = Recipe(op, prescale_factor, postscale_factor, process_set)
    return recipe.allreduce(_SCOPE, name, (tensor,), in_place=True).of_one().start()


def _traced(tensor: Tensor, name: str | None, *recipe: Any) -> Tensor:
    # Only now, since defining an operator loads parts of the compiler.
    from horovod.torch.collectives.allreduce_operator import trace_allreduce

    return trace_allreduce(tensor, name, *recipe)
