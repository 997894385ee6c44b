"""Reduce-scatters gradients during backward, and frees them.

Backward must wait when too many are on their way, or they would all be in memory after all. That
cannot deadlock only if every rank sends the same buckets in the same order. One run through all
buckets is a *sweep*, which is usually one backward pass. Each begins with a flag, so that a rank
that has run fewer passes learns of the others' sweeps, and sends zeros.
"""

from __future__ import annotations

import collections
import threading
from typing import Any, Callable, Mapping, NamedTuple

import torch
from torch import Tensor

from horovod import _native
from horovod.common.exceptions import HorovodInternalError
from horovod.common.objects import broadcast_object
from horovod.common.reduce_ops import Max
from horovod.common.waiting import synchronize
from horovod.torch.buffers import dense, describe
from horovod.torch.collectives.allreduce import allreduce_async_
from horovod.torch.collectives.launch import Call
from horovod.torch.gradients.exchange import Reduction
from horovod.torch.gradients.hooks import GradientHook, after_backward
from horovod.torch.sharding.heap import HeapTrimmer
from horovod.torch.sharding.shards import SCOPE
from horovod.torch.sharding.sums import GradientSums
from horovod.torch.streams import Origin

_BUCKETS_IN_FLIGHT = 3
_current_node = getattr(torch._C, "_current_autograd_node", lambda: None)


class _Transfer(NamedTuple):
    handle: int
    bytes: int = 0
    contexts: Mapping[Tensor, Any] = {}  # Of each parameter's compression. A flag has none.


class GradientScatter:
    """Adds this rank's stretch of each reduced gradient to `sums`.

    Args:
        reduction: How gradients are combined.
        bucket_bytes: How many go into one operation.
        sums: Where they go.
        on_sweep: Returns what to call as each sweep begins, if its owner still lives.
    """

    def __init__(
        self,
        reduction: Reduction,
        bucket_bytes: int,
        sums: GradientSums,
        on_sweep: Callable[[], Callable[[], None] | None],
    ) -> None:
        self.sums = sums
        self._reduction, self._bucket_bytes = reduction, bucket_bytes
        self._on_sweep = on_sweep
        self._lock = threading.RLock()  # Autograd has a thread for each GPU.
        self._names: dict[Tensor, str] = {}
        self._hooks: list[GradientHook] = []
        self._buckets: list[list[Tensor]] = []
        self._bucket_of: dict[int, tuple[Tensor, int]] = {}
        # The order of gradients since the buckets were guessed, until they follow it.
        self._arrivals: dict[int, None] | None = None
        self._in_flight: collections.deque[_Transfer] = collections.deque()
        self._ready: dict[int, Origin | None] = {}
        self._heap = HeapTrimmer()
        self._sweeps = 0
        self._next_bucket: int | None = None  # None between sweeps.

    def __del__(self) -> None:
        self.cover({})

    def cover(self, names: Mapping[Tensor, str]) -> bool:
        """Between steps, watch these parameters, given in forward order. Return if they are new."""
        if list(map(id, names)) == list(map(id, self._names)):
            return False
        for hook in self._hooks:
            hook.handle.remove()
        self._names = dict(names)
        self._hooks = [GradientHook(each, self, GradientScatter._on_gradient) for each in names]
        self._fill_buckets(list(names)[::-1])
        self._arrivals = {}
        return True

    def finish(self) -> None:
        """Wait until `sums` hold all gradients of all ranks so far."""
        with self._lock:
            if not self._buckets:
                return
            self._close_sweep()
            while synchronize(self._raise_flag(any(each.grad is not None for each in self._names))):
                self._open_sweep()
                self._close_sweep()
            self._collect(keeping=0)
            if self._sweeps > 0 and self._arrivals is not None:
                self._follow_order(self._arrivals)
            self._sweeps = 0

    def discard(self) -> None:
        """Drop the gradients, once the operations that other ranks count on are done."""
        with self._lock:
            self._close_sweep()
            self._collect(keeping=0)
            self.abandon()

    def abandon(self) -> None:
        """Drop everything without a word to the other ranks."""
        self.sums.clear()
        self._in_flight.clear()
        self._ready.clear()
        self._sweeps, self._next_bucket = 0, None

    def _on_gradient(self, key: int) -> None:
        with self._lock:
            parameter, bucket = self._bucket_of[key]
            if self._next_bucket is not None and bucket < self._next_bucket:
                self._close_sweep()  # This is its second gradient.
            if self._next_bucket is None:
                self._in_flight.append(_Transfer(self._raise_flag(True)))
                self._open_sweep()
            self._ready[key] = None if parameter.is_cpu else Origin(parameter)
            if self._arrivals is not None:
                self._arrivals[key] = None
            while self._next_bucket is not None and all(
                id(each) in self._ready for each in reversed(self._buckets[self._next_bucket])
            ):
                self._send_bucket(self._next_bucket)
            if self._next_bucket is not None:
                after_backward(self._on_end_of_backward)

    def _on_end_of_backward(self) -> None:
        # Reentrant checkpointing runs a backward inside a node of another, which has more to come.
        if _current_node() is None:
            with self._lock:
                self._close_sweep()

    def _raise_flag(self, is_sweeping: bool) -> int:
        flag = torch.tensor(is_sweeping, dtype=torch.uint8, device="cpu")
        name = f"pass {self._sweeps} of {next(iter(self._names.values()))}"
        return allreduce_async_(flag, name=name, op=Max, process_set=self._reduction.process_set)

    def _open_sweep(self) -> None:
        if notify := self._on_sweep():
            notify()
        self.sums.make_room(self._names)
        self._heap = HeapTrimmer()
        self._sweeps += 1
        self._next_bucket = 0

    def _close_sweep(self) -> None:
        while self._next_bucket is not None:
            self._send_bucket(self._next_bucket)

    def _send_bucket(self, index: int) -> None:
        compression, op, predivide_factor, _, process_set = self._reduction
        bucket = self._buckets[index]
        gradients, contexts = zip(*(compression.compress(self._take(each)) for each in bucket))
        name = f"{self._names[bucket[0]]} in pass {self._sweeps - 1}"
        outputs = [
            self.sums.output_for(each, gradient, is_first=self._sweeps == 1)
            for each, gradient in zip(bucket, gradients)
        ]
        buffers = list(map(describe, map(dense, gradients), outputs))
        details = op, 1 / predivide_factor, predivide_factor
        call = Call(
            _native.reducescatter, buffers, lambda: outputs, SCOPE, name, process_set, details
        )
        handle = call.start()
        size = sum(map(_bytes_of, gradients))
        self._in_flight.append(_Transfer(handle, size, dict(zip(bucket, contexts))))
        self._next_bucket = index + 1 if index + 1 < len(self._buckets) else None
        self._collect(keeping=max(size, _BUCKETS_IN_FLIGHT * self._bucket_bytes))

    def _take(self, parameter: Tensor) -> Tensor:
        gradient, parameter.grad = parameter.grad, None
        origin = self._ready.pop(id(parameter), None)
        if gradient is None:
            return parameter.detach().new_zeros(parameter.numel())
        if origin is not None:
            origin.hand_over(gradient)
        return (gradient.to_dense() if gradient.is_sparse else gradient).detach().reshape(-1)

    def _collect(self, keeping: int) -> None:
        """Wait for the oldest transfers, until the rest hold no more than so many bytes."""
        while self._in_flight and (not keeping or sum(t.bytes for t in self._in_flight) > keeping):
            try:
                results = synchronize(self._in_flight[0].handle)
            except HorovodInternalError:
                self.abandon()
                raise
            contexts = self._in_flight.popleft().contexts
            for index, (parameter, context) in enumerate(contexts.items()):
                stretch = self._reduction.compression.decompress(results[index], context)
                self.sums.add(parameter, stretch)
            self._heap.note_freed(sum(_bytes_of(each) for each in contexts if each.is_cpu))

    def _follow_order(self, arrivals: Mapping[int, None]) -> None:
        """A gradient that comes later than guessed keeps all later buckets in memory."""
        parameters, process_set = list(self._names), self._reduction.process_set
        index_of = {id(each): index for index, each in enumerate(parameters)}
        unused = [index for key, index in index_of.items() if key not in arrivals]
        own_order = [index_of[key] for key in arrivals] + unused[::-1]
        order = broadcast_object(own_order, (process_set.ranks or [0])[0], "buckets", process_set)
        self._fill_buckets([parameters[index] for index in order])
        self._arrivals = None

    def _fill_buckets(self, parameters: list[Tensor]) -> None:
        self._buckets, self._bucket_of = [], {}
        room, place = 0, None
        for each in parameters:
            if _bytes_of(each) > room or (each.is_cpu, each.device) != place:
                self._buckets.append([])
                room, place = self._bucket_bytes, (each.is_cpu, each.device)
            self._buckets[-1].append(each)
            self._bucket_of[id(each)] = each, len(self._buckets) - 1
            room -= _bytes_of(each)


def _bytes_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()
