"""The ranks of one group, and the operations that they have in flight."""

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
from horovod.torch.distributed.work import Follower, Work
from horovod.torch.streams import is_on_gpu

_Item = TypeVar("_Item")

# Collectives are named by their number in the group, so that they match neither those of another
# group of the same ranks nor the script's own. The names recur, or a timeline would drown in them.
_NAME_COUNT = 256


class Team:
    """`ranks` are the job's, in the group's order. That of the process set is ascending."""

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
        self._follower = Follower()
        self._side_streams: dict[torch.device, torch.cuda.Stream] = {}

    def in_set_order(self, items: Sequence[_Item]) -> list[_Item]:
        """Reorder a list that has an entry for each rank of the group."""
        if len(items) != self.size:
            raise ValueError(f"Expected one entry for each of {self.size} ranks, not {len(items)}")
        return [items[index] for index in self._order]

    def call(
        self, operation: Any, buffers: Sequence[Any], finish: Callable[..., Any], *details: Any
    ) -> Call:
        """Return a call that has yet to get its name."""
        return Call(operation, buffers, finish, "", None, self.process_set, details)

    def start(
        self, prepare: Callable[[], Call], outputs: Sequence[Tensor], inputs: Sequence[Tensor] = ()
    ) -> Work:
        """Start the next collective. `prepare` runs on the stream that the operation will use."""
        tensors = [*outputs, *inputs]
        if all(each.is_cpu for each in tensors):
            return self._start_next(prepare(), outputs, None)
        with self._beside_the_caller(tensors) as sample:
            return self._start_next(prepare(), outputs, sample)

    @contextlib.contextmanager
    def _beside_the_caller(self, tensors: Sequence[Tensor]) -> Iterator[Tensor | None]:
        """Switch to this group's own stream, so that a wait holds up no other work."""
        sample = next(each for each in tensors if not each.is_cpu)
        if not is_on_gpu(sample):  # Preparing the call will name the device, and refuse it.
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
            oldest.is_completed()  # Frees it, if nobody is going to wait.
        number = next(self._numbers) % _NAME_COUNT
        if namesake := self._collectives.get(number):
            namesake.settle()
        on_end = functools.partial(self._collectives.pop, number, None)
        work = Work(outputs, self._follower.follow, on_end)
        work.start(call, self._scope, str(number), sample)
        self._collectives[number] = work
        return work

    def start_message(self, call: Call, tensor: Tensor, tag: int) -> Work:
        """Start a send or a recv. They match by their tag, and then by their order."""
        number = next(self._message_numbers)
        work = Work([tensor], _follow_alone, functools.partial(self._messages.pop, number, None))
        work.start(call, self._scope, f"tag {tag}", None if tensor.is_cpu else tensor)
        self._messages[number] = work
        if number % _NAME_COUNT == 0:
            for earlier in list(self._messages.values()):
                earlier.is_completed()  # Frees it, if nobody is going to wait.
        return work

    def settle(self) -> None:
        """Wait for the collectives that have been started."""
        for work in list(self._collectives.values()):
            work.settle()

    def close(self) -> None:
        """End the thread. It waits for no other rank, which may have failed."""
        self._follower.stop()


def _follow_alone(wait: Callable[[], None]) -> None:
    """Messages arrive in any order, so each future has a thread of its own."""
    follower = Follower()

    def wait_and_stop() -> None:
        wait()
        follower.stop()

    follower.follow(wait_and_stop)
