"""Reduce-scatters gradients during backward, and frees them.

Backward must wait when too many gradients are in flight, or they would all be in memory after all.
To rule out a deadlock, every rank sends the same buckets in the same order. One run through all
buckets is a *sweep*, which is usually one backward pass. Each sweep begins with a header, so that a
rank that has run fewer passes learns of the other ranks' sweeps, and sends zeros.
"""

from __future__ import annotations

import collections
import ctypes
from typing import Any, Mapping, NamedTuple, NoReturn

from torch import Tensor
from torch.optim import Optimizer

from horovod import _native
from horovod.common.exceptions import HorovodInternalError
from horovod.common.objects import broadcast_object
from horovod.common.steps import SCOPE, Agreement, Header, Situation
from horovod.common.waiting import synchronize
from horovod.torch.buffers import dense, describe
from horovod.torch.collectives.call import Call
from horovod.torch.gradients.memory import is_shared
from horovod.torch.gradients.record import GradientRecord, is_placeholder
from horovod.torch.gradients.transfer import Reduction
from horovod.torch.gradients.watcher import GradientWatcher, intercept_clipping, live_watchers
from horovod.torch.sharding.gradients import AbsentGradients, GradientSums
from horovod.torch.streams import ProducerStream

_BUCKETS_IN_FLIGHT = 3
_IS_SWEEPING, _HAS_OVERFLOW, _IS_DROPPING, _IS_KEEPING = range(4)  # The flags of a header.
# Trim the heap once this much is freed. Trimmed pages cost a fault at their next use, so small
# models never trim.
_LARGEST_HOLES = 32 << 20
_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda padding: 0)


class _Transfer(NamedTuple):
    handle: int
    bytes: int
    heap_bytes: int  # Those that go back to malloc afterwards.
    contexts: Mapping[Tensor, Any]  # What `decompress` needs for each parameter.


class GradientScatter(GradientWatcher):
    """Adds this rank's shard of each reduced gradient to `sums`.

    Here a record `is_local` if, after what this rank has done, a single process would have a
    `.grad` for the parameter. It `is_reduced` if a single process would have had one in the last
    step.
    """

    _watches_alone = _serves_in_pass = True

    def __init__(
        self,
        optimizer: Optimizer,
        names: dict[Tensor, str],
        reduction: Reduction,
        bucket_bytes: int,
        sums: GradientSums,
    ) -> None:
        super().__init__(optimizer, names, reduction.process_set, passes=1)
        self.sums = sums
        self._reduction, self._bucket_bytes = reduction, bucket_bytes
        self._most_gradient_bytes = (_BUCKETS_IN_FLIGHT + 1) * bucket_bytes
        self._absent = AbsentGradients()
        self._trainable: list[GradientRecord] = []
        self._buckets: list[list[GradientRecord]] = []
        # The observed order of the gradients. It is None once the buckets follow that order, and
        # not the initial guess.
        self._arrivals: dict[GradientRecord, None] | None = None
        self._in_flight: collections.deque[_Transfer] = collections.deque()
        self._ready: dict[GradientRecord, ProducerStream | None] = {}
        self._heap = _HeapTrimmer()
        self._header: Header | None = None  # The header of a sweep that this rank has begun.
        self._sweep_name = ""
        self._next_bucket: int | None = None  # None between sweeps.
        self._sweeps = 0  # Sweeps since all ranks last had nothing in flight.
        self._has_swept = self._is_first_sweep = False
        self._is_skipped = False  # GradScaler has found an overflow.
        intercept_clipping()

    def refresh(self) -> None:
        """Adapt to changes, but not while other ranks may still send the former parameters."""
        self._notice_shutdown()
        if self._sweeps == 0:
            super().refresh()

    def finish(self, has_overflow: bool = False) -> bool:
        """Wait until `sums` has all ranks' gradients. Return whether any rank `has_overflow`."""
        with self._lock:
            self._leave_pass()
            self.enter()
            self._notice_zeroing()
            self._close_sweep()
            agreement = self._follow_sweeps(has_overflow)
            records = self.records
            self.refresh()
            # Parameters that were added or unfrozen still have their `.grad`.
            if self._choose_buckets() or self.records is not records:
                agreement = self._follow_sweeps(has_overflow)
            if self._has_swept and self._arrivals is not None:
                self._follow_order(self._arrivals)
            for record, is_used in zip(self.records, agreement.codes):
                record.is_local = bool(is_used)
                if not is_used:
                    self.sums.present.pop(record.parameter, None)
                elif (
                    record.parameter not in self.sums.present
                ):  # It was zeroed in place, and frozen.
                    self.sums.add_zeros(record.parameter)
            self._compare_replicas()
            self._is_skipped |= bool(agreement.flags[_HAS_OVERFLOW])
            return bool(agreement.flags[_HAS_OVERFLOW])

    def discard(self, set_to_none: bool = True) -> None:
        """Drop the gradients, after finishing the operations that other ranks depend on."""
        with self._lock:
            self._leave_pass()
            self.enter()
            # Zeroing in place does not undo an earlier None.
            earlier = self._absent.zeroed.values()
            self._drop(set_to_none or (bool(earlier) and all(earlier)))
            self._choose_buckets()

    def abandon(self) -> None:
        """Forget the current step without telling the other ranks, since the job is ending."""
        super().abandon()
        self._in_flight.clear()
        self._ready.clear()
        self._header = self._next_bucket = None
        self._sweeps = 0
        self._after_step()

    def reset_after_rejoin(self) -> None:
        """Also forget the order of the gradients, which a new worker has not learned."""
        super().reset_after_rejoin()
        # A failure interrupts the ranks at different points, where different layers may be frozen.
        self._trainable = []

    def watch_clipping(self, records: list[GradientRecord]) -> NoReturn:
        """Raise, since PyTorch's clipping functions cannot see the shards."""
        raise RuntimeError(
            "At stage 2 no reduced .grad is left to clip. Call optimizer.clip_grad_norm_(max_norm) "
            "or optimizer.clip_grad_value_(clip_value)"
        )

    def _after_step(self) -> None:
        self._absent.zeroed.clear()
        self._protocol.rounds = 0
        self._consume_gradients()

    def _consume_gradients(self) -> None:
        self.sums.clear()
        self._has_swept = self._is_skipped = False
        for record in self.records:
            record.is_local, record.is_reduced = False, record.is_local or record.is_reduced

    def _drop(self, set_to_none: bool) -> None:
        self._close_sweep()
        # Other ranks may have more sweeps in this step, so finish those first.
        if self._sweeps > 0:
            self._follow_sweeps(is_dropping=True)
        if self._has_swept and not self._is_skipped:
            self._count_drop()
        self._after_step()
        for record in self.records:
            record.is_local = record.is_reduced = record.is_reduced and not set_to_none
        self.refresh()

    def _notice_zeroing(self) -> None:
        if self._is_zeroed():
            self._drop(all(self._absent.zeroed.values()))

    def _is_zeroed(self) -> bool:
        """Return whether the script has zeroed the gradients through a module, or one by one."""
        zeroed = self._absent.zeroed
        held = (
            [record for record in self.records if record.is_local and self._has_swept]
            if zeroed
            else []
        )
        kept = [record for record in held if id(record.parameter) not in zeroed]
        if kept:
            zeroed.clear()
        if 0 < len(kept) < len(held):
            raise RuntimeError(
                f"Some gradients have been zeroed, but not that of '{kept[0].name}'. At stage 2 "
                "they can be dropped only all together, as by optimizer.zero_grad()"
            )
        return bool(zeroed)

    def _on_new_list(self, added: list[GradientRecord]) -> None:
        self._absent.watch([record.parameter for record in self.records])

    def _begin_pass(self, first: GradientRecord) -> None:
        self.refresh()
        self._notice_zeroing()
        self._close_sweep()  # Finish the sweep of a pass that ended in an exception.
        if not self._trainable:
            self._choose_buckets()

    def _on_gradient(self, record: GradientRecord) -> None:
        with self._lock:
            if record.bucket is None:
                return
            if self._next_bucket is not None and record.bucket < self._next_bucket:
                self._close_sweep()  # A second gradient for a bucket that was sent.
            if self._next_bucket is None:
                self._receive_own_header()
                self._header = self._send_header(Situation.PASSING, True)
                self._open_sweep(self._header)
            self._ready[record] = (
                None if record.parameter.is_cpu else ProducerStream(record.parameter)
            )
            if self._arrivals is not None:
                self._arrivals[record] = None
            while self._next_bucket is not None and all(
                each in self._ready for each in reversed(self._buckets[self._next_bucket])
            ):
                self._send_bucket(self._next_bucket)

    def _end_pass(self) -> None:
        with self._lock:
            self._close_sweep()
            self._receive_own_header()

    def _serve(self) -> None:
        if self._header is not None and not _native.poll(self._header.handle):
            return
        with self._lock:
            self._close_sweep()  # The rest of this pass goes into a later sweep.
            self._receive_own_header()
            self.refresh()
            if self._sweeps == 0 or not self._is_zeroed():
                self._notice_zeroing()
                self._answer_header(Situation.BLOCKED)
            elif self._try_to_close(False, is_dropping=True):
                self._notice_zeroing()

    def _follow_sweeps(self, has_overflow: bool = False, is_dropping: bool = False) -> Agreement:
        self._receive_own_header()
        while (agreement := self._try_to_close(has_overflow, is_dropping)) is None:
            pass
        return agreement

    def _try_to_close(self, has_overflow: bool, is_dropping: bool) -> Agreement | None:
        """Send a header that says this rank has no more passes. Return None unless all agree."""
        flags = has_overflow, is_dropping, not is_dropping
        agreement = self._answer_header(Situation.WAITING, *flags)
        if agreement.flags[_IS_SWEEPING] or agreement.is_any_blocked:
            return None
        self._collect(keeping=0)
        self._sweeps = 0
        droppers, keepers = agreement.flags[_IS_DROPPING], agreement.flags[_IS_KEEPING]
        if droppers and keepers:
            self._after_step()
            raise self._protocol.give_up(
                f"rank {droppers[0]} has dropped gradients that rank {keepers[0]} has not"
            )
        return agreement

    def _answer_header(self, situation: Situation, *flags: bool) -> Agreement:
        """Send a header outside backward, and take part in the sweep if any rank has one."""
        if not self._trainable:
            self._choose_buckets()
        has_own = any(map(_has_gradient, self._trainable))
        header = self._send_header(situation, has_own, *flags)
        agreement = self._receive(header)
        if agreement.flags[_IS_SWEEPING]:
            self._open_sweep(header)
            self._close_sweep()
        return agreement

    def _send_header(self, situation: Situation, *flags: bool) -> Header:
        # A parameter that was unfrozen only for a dropped pass has kept its zeroed `.grad`.
        codes = [record.is_local or _has_gradient(record) for record in self.records]
        return self._protocol.send([*flags, False, False, False][:4], codes, situation)

    def _receive_own_header(self) -> None:
        if self._header is not None:
            self._receive(self._header)
            self._header = None

    def _receive(self, header: Header) -> Agreement:
        try:
            agreement = self._protocol.receive(header)
        except HorovodInternalError:
            self.abandon()
            raise
        if agreement.error is not None:  # Ranks at different steps may have different buckets.
            self.abandon()
            raise agreement.error
        return agreement

    def _open_sweep(self, header: Header) -> None:
        if self._is_skipped:  # GradScaler skipped the step that would have consumed the gradients.
            self._consume_gradients()
        self.sums.allocate([record.parameter for record in self._trainable])
        self._heap, self._is_first_sweep = _HeapTrimmer(), not self._has_swept
        self._sweeps += 1
        self._sweep_name = f"{header.name}, pass {self._sweeps}"
        self._has_swept, self._next_bucket = True, 0 if self._buckets else None

    def _close_sweep(self) -> None:
        while self._next_bucket is not None:
            self._send_bucket(self._next_bucket)

    def _send_bucket(self, index: int) -> None:
        compression, op, predivide_factor, _, process_set = self._reduction
        bucket = [record.parameter for record in self._buckets[index]]
        compressed = (compression.compress(self._take(record)) for record in self._buckets[index])
        gradients, contexts = zip(*compressed)
        outputs = [
            self.sums.output_for(each, gradient, self._is_first_sweep)
            for each, gradient in zip(bucket, gradients)
        ]
        buffers = list(map(describe, map(dense, gradients), outputs))
        name = f"{self._sweep_name}, bucket {index}"
        details = op, 1 / predivide_factor, predivide_factor
        call = Call(
            _native.reducescatter, buffers, lambda: outputs, SCOPE, name, process_set, details
        )
        handle = call.start()
        size = sum(map(_bytes_of, gradients))
        on_heap = sum(_bytes_of(each) for each in gradients if each.is_cpu and not is_shared(each))
        self._in_flight.append(_Transfer(handle, size, on_heap, dict(zip(bucket, contexts))))
        self._next_bucket = index + 1 if index + 1 < len(self._buckets) else None
        # Do not block if another optimizer is busy: another rank may be waiting for one of its
        # buckets, which this pass would delay.
        others = (each for each in live_watchers() if isinstance(each, GradientScatter))
        may_wait = not any(each is not self and each._is_busy() for each in others)
        self._collect(max(size, _BUCKETS_IN_FLIGHT * self._bucket_bytes), may_wait)

    def _is_busy(self) -> bool:
        return self._is_in_pass() or self._protocol.is_waiting

    def _take(self, record: GradientRecord) -> Tensor:
        parameter, producer = record.parameter, self._ready.pop(record, None)
        gradient = parameter.grad
        if gradient is None or is_placeholder(gradient):
            return parameter.detach().new_zeros(parameter.numel())
        record.is_local = True
        del parameter.grad
        if producer is not None:
            producer.sync_current_stream(gradient)
        return (gradient.to_dense() if gradient.is_sparse else gradient).detach().reshape(-1)

    def _collect(self, keeping: int, may_wait: bool = True) -> None:
        """Wait for the oldest transfers, until the rest hold at most `keeping` bytes."""
        while self._in_flight and (not keeping or sum(t.bytes for t in self._in_flight) > keeping):
            if not (may_wait or _native.poll(self._in_flight[0].handle)):
                return
            self._receive_own_header()  # It raises if the ranks' parameters differ.
            try:
                self._protocol.wait(self._in_flight[0].handle)
                results = synchronize(self._in_flight[0].handle)
            except HorovodInternalError:
                self.abandon()
                raise
            _, _, heap_bytes, contexts = self._in_flight.popleft()
            for index, (parameter, context) in enumerate(contexts.items()):
                shard = self._reduction.compression.decompress(results[index], context)
                self.sums.add(parameter, shard)
            self._heap.note_freed(heap_bytes)

    def _choose_buckets(self) -> bool:
        """Between sweeps, rebuild the buckets if other parameters are trainable. Return if so."""
        # `names` is in the model's order, which the optimizer's groups need not be.
        records = (self._record_of.get(id(each)) for each in self.names if each.requires_grad)
        trainable = [record for record in records if record is not None]
        if trainable == self._trainable:
            return False
        self._trainable, self._arrivals = trainable, {}
        self._fill_buckets(trainable[::-1])
        return True

    def _follow_order(self, arrivals: Mapping[GradientRecord, None]) -> None:
        """Sort the buckets by the observed order. A late gradient keeps later buckets in memory."""
        unused = [record for record in reversed(self._trainable) if record not in arrivals]
        own_order = [record.name for record in (*arrivals, *unused)]
        root = (self.process_set.ranks or [0])[0]
        order = broadcast_object(own_order, root, "buckets", self.process_set)
        by_name = {record.name: record for record in self.records}
        self._fill_buckets([by_name[name] for name in order])
        self._arrivals = None

    def _fill_buckets(self, records: list[GradientRecord]) -> None:
        self._buckets, room, device = [], 0, None
        for record in self.records:
            record.bucket = None
        for record in records:
            if _bytes_of(record.parameter) > room or record.parameter.device != device:
                self._buckets.append([])
                room, device = self._bucket_bytes, record.parameter.device
            self._buckets[-1].append(record)
            record.bucket = len(self._buckets) - 1
            room -= _bytes_of(record.parameter)


def _has_gradient(record: GradientRecord) -> bool:
    return record.parameter.grad is not None and not is_placeholder(record.parameter.grad)


def _bytes_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


class _HeapTrimmer:
    """Returns the memory of the gradients that one backward pass frees to the system.

    PyTorch requests aligned memory, for which glibc needs a free block larger than the request. So
    one gradient's freed block may not fit the next, and the heap would grow as if nothing had been
    freed.
    """

    def __init__(self) -> None:
        self._holes = 0

    def note_freed(self, host_bytes: int) -> None:
        """Trim the heap if there is enough to gain."""
        self._holes += host_bytes
        if self._holes >= _LARGEST_HOLES:
            self._holes = 0
            _trim(ctypes.c_size_t(0))
