"""Reduces a list of gradients, and puts the results into `.grad`."""

from __future__ import annotations

from itertools import compress, repeat
from operator import attrgetter, is_not, ne
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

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
from horovod.torch.gradients.slot import (
    ABSENT,
    DENSE,
    EMPTY,
    Slot,
    gradients_of,
    layout_of,
    note_touched,
    zero_gradient,
)
from horovod.torch.internals import current_raw_stream, have_own_memory, values_of, versions_of
from horovod.torch.streams import Origin

_REAL_TYPES = {dtype for dtype in DTYPES if not dtype.is_complex}


class Reduction(NamedTuple):
    """What is done to each gradient."""

    compression: Compressor
    op: int
    predivide_factor: float
    sparse_as_dense: bool
    process_set: ProcessSet


class DenseTransfer:
    """One grouped allreduce for each device. It works in place wherever it can.

    The usual bucket is read by `map` alone, so the interpreter runs no code for each gradient.
    """

    def __init__(
        self, slots: Sequence[Slot], name: str, reduction: Reduction, is_complete: bool = False
    ) -> None:
        """With `is_complete`, autograd has just added to each of these gradients."""
        _await_streams(slots)
        self._slots, self._compression = slots, reduction.compression
        self._gradients = self._sent = gradients_of(slots)
        self._contexts: list[Any] = []  # How to decompress each.
        self.is_plain = is_complete and self._compression is NoneCompressor and self._are_plain()
        if not self.is_plain:
            self._prepare()
        self._versions = versions_of(self._gradients)
        for slot in slots:
            slot.is_sent = True
        self._operations: list[tuple[int, Origin | None, list[Tensor]]] = []
        devices = list(map(Tensor.get_device, self._sent))
        for number, device in enumerate(dict.fromkeys(devices)):
            members = list(compress(self._sent, map(device.__eq__, devices)))
            self._start(members, device, name + "'" * number, reduction)

    def _are_plain(self) -> bool:
        gradients, slots = self._gradients, self._slots
        return (
            {*map(type, gradients)} == {Tensor}
            and {*map(attrgetter("layout"), gradients)} == {torch.strided}
            and list(map(Tensor.stride, gradients)) == list(map(attrgetter("strides"), slots))
            and {*map(attrgetter("dtype"), gradients)} <= _REAL_TYPES
            and not any(map(Tensor.is_neg, gradients))
            and {*map(type, map(attrgetter("shared"), slots))} == {type(None)}
            and have_own_memory(gradients)
        )

    @torch.no_grad()
    def _prepare(self) -> None:
        self._sent, addresses = [], set()
        for slot in self._slots:
            part = _local_part(slot, DENSE)
            if part.is_sparse:
                part = part.to_dense()
            elif part is slot.parameter.grad:
                # Autograd may adopt a view as `.grad`, as for `hidden + bias.unsqueeze(0)`. That
                # memory is also another parameter's gradient, or one that backward still needs.
                if slot.is_adopted and not have_own_memory([part]):
                    part.data = part.clone()  # The script may have kept this very tensor.
                elif part.data_ptr() in addresses and part.numel() > 0:
                    slot.parameter.grad = part = part.clone()
                addresses.add(part.data_ptr())
            part, context = self._compression.compress(part)
            self._sent.append(_in_format(part, slot))
            self._contexts.append(context)
        self._gradients = gradients_of(self._slots)

    def _start(self, tensors: list[Tensor], device: int, name: str, reduction: Reduction) -> None:
        _, op, factor, _, process_set = reduction
        origin, place = None, []
        if device >= 0:
            gpu_memory.serve()
            origin = Origin(tensors[0])
            place = [repeat(device), repeat(origin.stream.cuda_stream)]
        addresses = list(map(Tensor.data_ptr, tensors))
        shapes = zip(map(Tensor.numel, tensors))  # The headers compare the real ones.
        dtypes = map(DTYPES.__getitem__, map(attrgetter("dtype"), tensors))
        buffers: Any = tuple(zip(tensors, addresses, addresses, shapes, dtypes, *place))
        details = name, id_of(process_set), op, 1 / factor, factor
        handle = _native.allreduce(buffers, tuple, SCOPE, *details)
        self._operations.append((handle, origin, tensors))

    def wait(self) -> None:
        """Return once nothing writes to the gradients. It may be called again."""
        for handle, origin, members in self._operations:
            try:
                if _native.wait(handle) is not None and origin is not None:
                    origin.hand_over(*members)
            finally:
                _native.release(handle)

    def find_edited(self) -> Iterator[Slot]:
        """Yield the slots whose gradients the script has changed since they were sent."""
        yield from compress(self._slots, map(is_not, gradients_of(self._slots), self._gradients))
        yield from compress(self._slots, map(ne, versions_of(self._gradients), self._versions))

    def store(self, layouts: Mapping[Slot, int]) -> None:
        """Put the results into `.grad`. `layouts` has those of the slots that are not DENSE."""
        if self.is_plain:
            for slot in self._slots:
                slot.is_local, slot.is_reduced = False, True
            return
        for slot, sent, context in zip(self._slots, self._sent, self._contexts):
            if (layout := layouts.get(slot, DENSE)) != ABSENT:
                result = self._compression.decompress(sent, context).detach()
                sparse_dims = 0 if layout == DENSE else max(layout - EMPTY, 1)
                _store(slot, result.to_sparse(sparse_dims) if sparse_dims else result)


@torch.no_grad()
def reduce_sparse(slot: Slot, layout: int, name: str, reduction: Reduction) -> None:
    """Reduce a gradient that is sparse on every rank that has it."""
    _await_streams([slot])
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


def _await_streams(slots: Sequence[Slot]) -> None:
    """Let the current streams use the gradients, each of which is ready only on its own."""
    for device, handle in filter(None, set(map(attrgetter("stream"), slots))):
        if handle != current_raw_stream(device):
            current = torch.cuda.current_stream(device)
            current.wait_stream(gpu_memory.stream_of(device, handle))
            for gradient in gradients_of(each for each in slots if each.stream == (device, handle)):
                if gradient is not None and gradient.get_device() == device:
                    values_of(gradient).record_stream(current)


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


def _store(slot: Slot, result: Tensor) -> None:
    if slot.shared is not None:
        result = _add(result, slot.shared.detach())
    gradient = slot.parameter.grad
    note_touched(gradient)
    if result.is_sparse:
        # GradScaler looks for an overflow in the entries, and not in their sums.
        slot.parameter.grad = result.coalesce()
    elif gradient is None or gradient.is_sparse:
        slot.parameter.grad = result.to(slot.parameter.dtype)
    elif gradient.data_ptr() != result.data_ptr() or gradient.dtype != result.dtype:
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
