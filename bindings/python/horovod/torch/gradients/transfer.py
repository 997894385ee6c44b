"""Reduces a list of gradients, and puts the results into `.grad`."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from horovod import _native
from horovod.common.process_sets import ProcessSet, id_of
from horovod.common.reduce_ops import Average, Sum
from horovod.common.steps import SCOPE
from horovod.common.waiting import synchronize
from horovod.torch import gpu_memory
from horovod.torch.buffers import DTYPES, dense
from horovod.torch.collectives.sparse import sum_sparse
from horovod.torch.compression import Compressor, NoneCompressor
from horovod.torch.gradients.placeholders import note_touched
from horovod.torch.gradients.slot import ABSENT, DENSE, EMPTY, Slot, layout_of, zero_gradient
from horovod.torch.internals import is_sole_user, is_view, version_of
from horovod.torch.streams import Origin

_OWNS_MEMORY = "_horovod_owns_memory"


class Reduction(NamedTuple):
    """What is done to each gradient."""

    compression: Compressor
    op: int
    predivide_factor: float
    sparse_as_dense: bool
    process_set: ProcessSet


class DenseTransfer:
    """One grouped allreduce for each device. It works in place wherever it can."""

    def __init__(self, slots: Sequence[Slot], name: str, reduction: Reduction) -> None:
        compression, op, factor, _, process_set = reduction
        self._compression = None if compression is NoneCompressor else compression
        # The slot, its gradient with that one's version, what travels, and how to decompress it.
        self._parts: list[tuple[Slot, Tensor | None, int, Tensor, Any]] = []
        by_device: dict[int, list[Tensor]] = {}
        with torch.no_grad():
            for slot in slots:
                gradient = slot.parameter.grad
                if slot.is_local and slot.shared is None and layout_of(gradient) == DENSE:
                    gradient = sent = _with_own_memory(slot.parameter, gradient)
                else:
                    sent = _local_part(slot, DENSE)
                    sent = sent.to_dense() if sent.is_sparse else sent
                context = None
                if self._compression is not None:
                    sent, context = self._compression.compress(sent)
                sent = _in_format(sent, slot)
                version = 0 if gradient is None else version_of(gradient)
                self._parts.append((slot, gradient, version, sent, context))
                by_device.setdefault(sent.get_device(), []).append(sent)
                slot.is_sent = True
        self._operations: list[tuple[int, Origin | None, list[Tensor]]] = []
        for number, (device, members) in enumerate(by_device.items()):
            origin = Origin(members[0]) if device >= 0 else None
            place = () if origin is None else (device, origin.stream.cuda_stream)
            if origin is not None:
                gpu_memory.serve()
            buffers: Any = tuple(
                (sent, at := sent.data_ptr(), at, sent.shape, DTYPES[sent.dtype], *place)
                for sent in members
            )
            details = name + "'" * number, id_of(process_set), op, 1 / factor, factor
            handle = _native.allreduce(buffers, tuple, SCOPE, *details)
            self._operations.append((handle, origin, members))

    def wait(self) -> None:
        """Return once nothing writes to the gradients. It may be called again."""
        for handle, origin, members in self._operations:
            try:
                if _native.wait(handle) is not None and origin is not None:
                    origin.hand_over(*members)
            finally:
                _native.release(handle)

    def find_edited(self) -> list[Slot]:
        """Return the slots whose gradients the script has changed since they were sent."""
        return [
            slot
            for slot, gradient, version, _, _ in self._parts
            if slot.parameter.grad is not gradient
            or (gradient is not None and version_of(gradient) != version)
        ]

    def store(self, layouts: dict[Slot, int]) -> None:
        """Put the results into `.grad`. `layouts` has those of the slots that are not DENSE."""
        for slot, gradient, _, result, context in self._parts:
            layout = layouts.get(slot, DENSE)
            slot.is_sent = False
            if result is gradient and layout == DENSE and self._compression is None:
                slot.is_local, slot.is_reduced = False, True
            elif layout != ABSENT:
                if self._compression is not None:
                    result = self._compression.decompress(result, context)  # noqa: PLW2901
                is_dense = layout == DENSE
                _store(slot, result if is_dense else result.to_sparse(max(layout - EMPTY, 1)))


def reduce_sparse(slot: Slot, layout: int, name: str, reduction: Reduction) -> None:
    """Reduce a gradient that is sparse on every rank that has it."""
    if layout == EMPTY:
        if slot.parameter.grad is None:
            slot.parameter.grad = zero_gradient(slot.parameter, EMPTY)
        slot.is_local = False
        return
    if reduction.op not in (Average, Sum):
        raise NotImplementedError(
            f"The gradient of '{slot.name}' is sparse, which needs op=hvd.Average or op=hvd.Sum; "
            "for another op, pass sparse_as_dense=True"
        )
    call = sum_sparse(_local_part(slot, layout), name, reduction.op, reduction.process_set)
    _store(slot, synchronize(call.start()))


def _local_part(slot: Slot, layout: int) -> Tensor:
    """Return what this rank adds to the reduction, which leaves out what all ranks have already."""
    gradient = slot.parameter.grad
    if gradient is None or layout_of(gradient) == EMPTY:
        return zero_gradient(slot.parameter, layout)
    if slot.is_local:
        return gradient if slot.shared is None else _add(gradient, -slot.shared)
    if slot.is_reduced:
        slot.shared = gradient
    return zero_gradient(slot.parameter, layout)


@torch.no_grad()
def _store(slot: Slot, result: Tensor) -> None:
    if slot.shared is not None:
        result = _add(result, slot.shared)
    gradient = slot.parameter.grad
    note_touched(gradient)
    if result.is_sparse:
        # GradScaler looks for an overflow in the entries, and not in their sums.
        slot.parameter.grad = result.coalesce()
    elif gradient is None or gradient.is_sparse:
        slot.parameter.grad = result.to(slot.parameter.dtype)
    elif gradient is not result:
        gradient.detach().copy_(result)
    slot.is_local, slot.is_reduced, slot.shared = False, True, None


def _add(first: Tensor, second: Tensor) -> Tensor:
    """Return the sum of two gradients, either of which may be sparse."""
    return second + first if first.is_sparse else first + second


def _in_format(tensor: Tensor, slot: Slot) -> Tensor:
    """Return `tensor`, or a copy, with its elements in the order that the ranks have agreed on."""
    if slot.memory_format is torch.contiguous_format or tensor.dim() != slot.parameter.dim():
        return dense(tensor)
    return tensor.contiguous(memory_format=slot.memory_format)


def _with_own_memory(parameter: Tensor, gradient: Any) -> Tensor:
    """Return `.grad`, after replacing it by a copy if it may share its memory.

    Autograd may adopt a view as `.grad`, as for `hidden + bias.unsqueeze(0)`. That memory is then
    also the gradient that backward has yet to pass on to earlier layers, or another parameter's.
    """
    # What autograd adopts has no base. A view that has one is the script's own arrangement.
    if not hasattr(gradient, _OWNS_MEMORY) and not is_view(gradient):
        if not is_sole_user(gradient):
            parameter.grad = gradient = gradient.clone()
        setattr(gradient, _OWNS_MEMORY, True)  # Later passes add to it in place.
    return gradient  # type: ignore[no-any-return]
