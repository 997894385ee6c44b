"""Reduces a list of gradients, and puts the results into `.grad`."""

from __future__ import annotations

from itertools import compress, repeat
from operator import attrgetter, is_not, ne, or_
from typing import Any, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from horovod import _native
from horovod.common.exceptions import HorovodInternalError
from horovod.common.process_sets import ProcessSet, id_of
from horovod.common.reduce_ops import Average, Sum
from horovod.common.steps import SCOPE, StepProtocol
from horovod.common.waiting import synchronize
from horovod.torch import gpu_memory
from horovod.torch.buffers import DTYPES, dense
from horovod.torch.collectives.sparse import sum_sparse
from horovod.torch.compression import Compressor, NoneCompressor
from horovod.torch.gradients.record import (
    ABSENT,
    DENSE,
    EMPTY,
    GradientRecord,
    gradients_of,
    layout_of,
    note_touched,
    zero_gradient,
)
from horovod.torch.internals import current_raw_stream, have_own_memory, values_of, versions_of
from horovod.torch.streams import ProducerStream

SHUT_DOWN = "Horovod has been shut down since backward, so the gradients were not reduced"
_REAL_TYPES = {dtype for dtype in DTYPES if not dtype.is_complex}
_shared_of, _layout_of = attrgetter("shared"), attrgetter("layout")
_is_channels_last = attrgetter("is_channels_last")


class Reduction(NamedTuple):
    """The options for reducing gradients."""

    compression: Compressor
    op: int
    predivide_factor: float
    sparse_as_dense: bool
    process_set: ProcessSet


class QueuedOnGpus:
    """The allreduces that only a stream waits for. A failure may yet make their results invalid."""

    def __init__(self, protocol: StepProtocol) -> None:
        self.handles: set[int] = set()
        self._protocol = protocol

    def wait(self) -> HorovodInternalError | None:
        """Wait until the GPUs have run them. Return why the results are invalid, if they are."""
        failure = None
        for handle in sorted(self.handles):
            try:
                if not self._protocol.wait(handle):
                    raise HorovodInternalError(SHUT_DOWN)
            except HorovodInternalError as error:
                failure = failure or error
            self.handles.discard(handle)
            _native.release(handle)
        return failure


class DenseTransfer:
    """Reduces dense gradients with one grouped allreduce per device, in place where possible.

    The usual case uses only `map`, so that no Python bytecode runs for each gradient.
    """

    def __init__(
        self,
        records: Sequence[GradientRecord],
        name: str,
        reduction: Reduction,
        is_complete: bool = False,
    ) -> None:
        """Start the allreduces. With `is_complete`, autograd has just computed each gradient."""
        self._records, self._compression = records, reduction.compression
        self._gradients = self._sent = gradients_of(records)
        self._contexts: list[Any] = []  # What `decompress` needs for each gradient.
        self._operations: list[tuple[int, ProducerStream | None, list[Tensor]]] = []
        may_be_plain = is_complete and self._compression is NoneCompressor and self._are_local()
        self.is_plain = may_be_plain and self._start_on_cpu(name, reduction)
        if not self.is_plain:
            _await_streams(records)
            self.is_plain = may_be_plain and self._are_plain()
            if not self.is_plain:
                self._prepare()
            devices = list(map(Tensor.get_device, self._sent))
            for number, device in enumerate(dict.fromkeys(devices)):
                members = list(compress(self._sent, map(device.__eq__, devices)))
                self._start(members, device, name + "'" * number, reduction)
        self._versions = versions_of(self._gradients)
        for record in records:
            record.is_sent = True

    def _are_local(self) -> bool:
        """Return whether each gradient has no reduced part, and memory that is only its own."""
        return (
            {*map(type, map(_shared_of, self._records))} == {type(None)}
            and {*map(type, self._gradients)} == {Tensor}
            and {*map(_layout_of, self._gradients)} == {torch.strided}
            and have_own_memory(self._gradients)
        )

    def _start_on_cpu(self, name: str, reduction: Reduction) -> bool:
        """Let the extension start the usual case on the CPU, with row-major gradients."""
        if not self._gradients[0].is_cpu or any(map(_is_channels_last, self._records)):
            return False
        _, op, factor, _, process_set = reduction
        details = name, id_of(process_set), op, 1 / factor, factor
        handle = _native.allreduce_plain_group(tuple(self._gradients), SCOPE, *details)
        if handle is not None:
            self._operations.append((handle, None, self._gradients))
        return handle is not None

    def _are_plain(self) -> bool:
        gradients, records = self._gradients, self._records
        return (
            list(map(Tensor.stride, gradients)) == list(map(attrgetter("strides"), records))
            and {*map(attrgetter("dtype"), gradients)} <= _REAL_TYPES
            and not any(map(Tensor.is_neg, gradients))
        )

    @torch.no_grad()
    def _prepare(self) -> None:
        self._sent, addresses = [], set()
        for record in self._records:
            part = _local_part(record, DENSE)
            if part.is_sparse:
                part = part.to_dense()
            elif part is record.parameter.grad:
                # Autograd may use a view as `.grad`, as for `hidden + bias.unsqueeze(0)`. Its
                # memory may then be another parameter's gradient, or one that backward still needs.
                # So copy it.
                if record.is_adopted and not have_own_memory([part]):
                    part.data = part.clone()  # Keep the tensor object: the script may hold it.
                elif part.data_ptr() in addresses and part.numel() > 0:
                    record.parameter.grad = part = part.clone()
                addresses.add(part.data_ptr())
            part, context = self._compression.compress(part)
            self._sent.append(_in_format(part, record))
            self._contexts.append(context)
        self._gradients = gradients_of(self._records)

    def _start(self, tensors: list[Tensor], device: int, name: str, reduction: Reduction) -> None:
        _, op, factor, _, process_set = reduction
        producer, place = None, []
        if device >= 0:
            gpu_memory.serve()
            producer = ProducerStream(tensors[0])
            place = [repeat(device), repeat(producer.stream.cuda_stream)]
        addresses = list(map(Tensor.data_ptr, tensors))
        # Flat shapes suffice, since the header compares the real ones.
        shapes = zip(map(Tensor.numel, tensors))
        dtypes = map(DTYPES.__getitem__, map(attrgetter("dtype"), tensors))
        buffers: Any = tuple(zip(tensors, addresses, addresses, shapes, dtypes, *place))
        details = name, id_of(process_set), op, 1 / factor, factor
        handle = _native.allreduce(buffers, tuple, SCOPE, *details)
        self._operations.append((handle, producer, tensors))

    def wait(self, queued: QueuedOnGpus) -> None:
        """Wait for the results. On a GPU only the current stream waits. It may be called again."""
        for handle, producer, members in self._operations:
            try:
                if producer is None:
                    _native.wait(handle)
                else:
                    _native.wait_on_stream(handle)
                    queued.handles.add(handle)
                    producer.sync_current_stream(*members)
            finally:
                _native.release(handle)

    def find_edited(self) -> GradientRecord | None:
        """Return a record whose gradient the script has changed since it was sent, or None."""
        replaced = map(is_not, gradients_of(self._records), self._gradients)
        written = map(ne, versions_of(self._gradients), self._versions)
        return next(compress(self._records, map(or_, replaced, written)), None)

    def store(self, layouts: Mapping[GradientRecord, int]) -> None:
        """Put the results into `.grad`. `layouts` has the layouts that are not DENSE."""
        if self.is_plain:
            for record in self._records:
                record.is_local, record.is_reduced = False, True
            return
        for record, sent, context in zip(self._records, self._sent, self._contexts):
            if (layout := layouts.get(record, DENSE)) != ABSENT:
                result = self._compression.decompress(sent, context).detach()
                sparse_dims = 0 if layout == DENSE else max(layout - EMPTY, 1)
                _store(record, result.to_sparse(sparse_dims) if sparse_dims else result)


@torch.no_grad()
def reduce_sparse(record: GradientRecord, layout: int, name: str, reduction: Reduction) -> None:
    """Reduce a gradient that is sparse on every rank that has it."""
    _await_streams([record])
    if layout == EMPTY:
        if record.parameter.grad is None:
            record.parameter.grad = zero_gradient(record.parameter, EMPTY)
        record.is_local = False
        return
    if reduction.op not in (Average, Sum):
        raise NotImplementedError(
            f"The gradient of '{record.name}' is sparse, which needs op=hvd.Average or op=hvd.Sum; "
            "for another op, pass sparse_as_dense=True"
        )
    call = sum_sparse(_local_part(record, layout), name, reduction.op, reduction.process_set)
    _store(record, synchronize(call.start()))


def _await_streams(records: Sequence[GradientRecord]) -> None:
    """Make the current streams wait for the streams on which the gradients were computed."""
    for device, handle in filter(None, set(map(attrgetter("stream"), records))):
        if handle != current_raw_stream(device):
            current = torch.cuda.current_stream(device)
            current.wait_stream(gpu_memory.stream_of(device, handle))
            for gradient in gradients_of(
                each for each in records if each.stream == (device, handle)
            ):
                if gradient is not None and gradient.get_device() == device:
                    values_of(gradient).record_stream(current)


def _local_part(record: GradientRecord, layout: int) -> Tensor:
    """Return this rank's contribution: the gradient without its already reduced part."""
    gradient = record.parameter.grad
    if gradient is None or layout_of(gradient) == EMPTY:
        return zero_gradient(record.parameter, layout)
    if record.is_local:
        return gradient if record.shared is None else _add(gradient, -record.shared)
    if record.is_reduced:
        record.shared = gradient
    return zero_gradient(record.parameter, layout)


def _store(record: GradientRecord, result: Tensor) -> None:
    if record.shared is not None:
        result = _add(result, record.shared.detach())
    gradient = record.parameter.grad
    note_touched(gradient)
    if result.is_sparse:
        # Coalesce, since GradScaler checks single entries for an overflow, and not their sums.
        record.parameter.grad = result.coalesce()
    elif gradient is None or gradient.is_sparse:
        record.parameter.grad = result.to(record.parameter.dtype)
    elif gradient.data_ptr() != result.data_ptr() or gradient.dtype != result.dtype:
        gradient.detach().copy_(result)
    record.is_local, record.is_reduced, record.shared = False, True, None


def _add(first: Tensor, second: Tensor) -> Tensor:
    """Return the sum of two gradients, either of which may be sparse."""
    return second + first if first.is_sparse else first + second


def _in_format(tensor: Tensor, record: GradientRecord) -> Tensor:
    """Return `tensor`, or a copy, with its elements in the order that the ranks have agreed on."""
    if record.memory_format is torch.contiguous_format or tensor.dim() != record.parameter.dim():
        return dense(tensor)
    return tensor.contiguous(memory_format=record.memory_format)
