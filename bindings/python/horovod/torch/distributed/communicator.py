"""The ranks of one torch.distributed group, and the operations that they have in flight."""

from __future__ import annotations

import contextlib
import functools
import itertools
from typing import Any, Callable, Iterator, Sequence, TypeVar

import torch
from torch import Tensor

from horovod.common import layout
from horovod.common.process_sets import ProcessSet
from horovod.torch.collectives.call import Call
from horovod.torch.distributed.work import WaitThread, Work
from horovod.torch.streams import is_on_gpu

_Item = TypeVar("_Item")

# Collectives are named by their sequence number in the group, so that they never match those of
# another group or of the script. The numbers wrap around, since a timeline has one row for each
# name.
_NAME_COUNT = 256


class Communicator:
    """One group. `ranks` are job ranks in the group's order; the process set's are ascending."""

    def __init__(self, name: str, ranks: Sequence[int], process_set: ProcessSet) -> None:
        self.ranks, self.process_set = list(ranks), process_set
        self.rank, self.size = self.ranks.index(layout.rank()), len(ranks)
        self.is_ascending = self.ranks == sorted(ranks)
        self._order = sorted(range(self.size), key=self.ranks.__getitem__)
        self._scope = f"torch.distributed.{name}"
        self._numbers = itertools.count()
        self._collectives: dict[int, Work] = {}
        self._message_numbers = itertools.count()
        self._messages: dict[int, Work] = {}
        self._waiter = WaitThread()
        self._side_streams: dict[torch.device, torch.cuda.Stream] = {}

    def in_set_order(self, items: Sequence[_Item]) -> list[_Item]:
        """Reorder a list with one entry per rank from the group's order to the process set's."""
        if len(items) != self.size:
            raise ValueError(f"Expected one entry for each of {self.size} ranks, not {len(items)}")
        return [items[index] for index in self._order]

    def call(
        self, operation: Any, buffers: Sequence[Any], finish: Callable[..., Any], *details: Any
    ) -> Call:
        """Prepare a call. It gets its name when it is started."""
        return Call(operation, buffers, finish, "", None, self.process_set, details)

    def start(
        self, prepare: Callable[[], Call], outputs: Sequence[Tensor], inputs: Sequence[Tensor] = ()
    ) -> Work:
        """Start the next collective. `prepare` runs on the stream that the operation will use."""
        tensors = [*outputs, *inputs]
        if all(each.is_cpu for each in tensors):
            return self._start_next(prepare(), outputs, None)
        with self._on_side_stream(tensors) as sample:
            return self._start_next(prepare(), outputs, sample)

    @contextlib.contextmanager
    def _on_side_stream(self, tensors: Sequence[Tensor]) -> Iterator[Tensor | None]:
        """Switch to this group's own stream, so that waiting does not block the caller's stream."""
        sample = next(each for each in tensors if not each.is_cpu)
        if not is_on_gpu(sample):  # Preparing the call will raise an error that names the device.
            yield None
            return
        if sample.device not in self._side_streams:
            self._side_streams[sample.device] = torch.cuda.Stream(sample.device)
        stream = self._side_streams[sample.device]
        stream.wait_stream(torch.cuda.current_stream(sample.device))
        for tensor in tensors:
            for part in (tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,):
                part.record_stream(stream)
        with torch.cuda.stream(stream):
            yield sample

    def _start_next(self, call: Call, outputs: Sequence[Tensor], sample: Tensor | None) -> Work:
        for oldest in list(self._collectives.values())[:1]:
            oldest.is_completed()  # Frees it if it is done, in case nobody waits for it.
        number = next(self._numbers) % _NAME_COUNT
        if same_number := self._collectives.get(number):
            same_number.complete()
        on_end = functools.partial(self._collectives.pop, number, None)
        work = Work(outputs, self._waiter.run_in_background, on_end)
        work.start(call, self._scope, str(number), sample)
        self._collectives[number] = work
        return work

    def start_message(self, call: Call, tensor: Tensor, tag: int) -> Work:
        """Start a send or a recv. They match by their tag, and then by their order."""
        number = next(self._message_numbers)
        work = Work(
            [tensor], _wait_on_own_thread, functools.partial(self._messages.pop, number, None)
        )
        work.start(call, self._scope, f"tag {tag}", None if tensor.is_cpu else tensor)
        self._messages[number] = work
        if number % _NAME_COUNT == 0:
            for earlier in list(self._messages.values()):
                earlier.is_completed()  # Frees it if it is done, in case nobody waits for it.
        return work

    def complete(self) -> None:
        """Wait for the collectives that have been started."""
        for work in list(self._collectives.values()):
            work.complete()

    def close(self) -> None:
        """Stop the thread, without waiting for other ranks, which may have failed."""
        self._waiter.stop()


def _wait_on_own_thread(wait: Callable[[], None]) -> None:
    """Wait on a thread of its own, since sends and receives can finish in any order."""
    waiter = WaitThread()

    def wait_and_stop() -> None:
        wait()
        waiter.stop()

    waiter.run_in_background(wait_and_stop)
