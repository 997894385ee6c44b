"""The ranks of one torch.distributed group, and the operations that they have in flight."""

from __future__ import annotations

import contextlib
import functools
import itertools
from datetime import timedelta
from typing import Any, Callable, Iterator, Sequence, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from horovod.common import layout
from horovod.common.process_sets import ProcessSet
from horovod.torch.collectives.call import Call
from horovod.torch.distributed.futures import FutureThread
from horovod.torch.distributed.timeouts import Timeout
from horovod.torch.distributed.work import Work
from horovod.torch.streams import is_on_gpu

_Item = TypeVar("_Item")

# Collectives are named by their sequence number in the group, so that they never match those of
# another group or of the script. The numbers wrap around, since a timeline has one row for each
# name.
_NAME_COUNT = 256


class Communicator:
    """One group. `ranks` are job ranks in the group's order; the process set's are ascending."""

    has_carried_tensors = False  # Of any group.

    def __init__(
        self,
        name: str,
        ranks: Sequence[int],
        process_set: ProcessSet,
        timeout: timedelta,
        work_type: type[Work],
    ) -> None:
        self.ranks, self.process_set, self.timeout = list(ranks), process_set, timeout
        self.rank, self.size = self.ranks.index(layout.rank()), len(ranks)
        self.is_ascending = self.ranks == sorted(ranks)
        self.collective_count = 0
        self.coalesced: list[Work] | None = None  # If it is a list, every new work is added.
        self._order = sorted(range(self.size), key=self.ranks.__getitem__)
        self._scope = f"torch.distributed.{name}"
        self._work_type = work_type
        # The unfinished works by their numbers, oldest first.
        self._collectives: dict[int, Work] = {}
        self._messages: dict[int, Work] = {}
        self._message_numbers = itertools.count()
        self._futures = FutureThread()
        self._side_streams: dict[torch.device, torch.cuda.Stream] = {}
        self._timed_out: Exception | None = None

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
        self,
        timeout: Timeout,
        prepare: Callable[[], Call],
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor] = (),
    ) -> Work:
        """Start the next collective. `prepare` runs on the stream that the operation will use."""
        tensors = [*outputs, *inputs]
        if all(each.is_cpu for each in tensors):
            return self._start_collective(timeout, prepare(), outputs, None)
        with self._on_side_stream(tensors) as sample:
            return self._start_collective(
                timeout._replace(is_on_gpu=True), prepare(), outputs, sample
            )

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

    def _start_collective(
        self, timeout: Timeout, call: Call, outputs: Sequence[Tensor], sample: Tensor | None
    ) -> Work:
        for oldest in list(self._collectives.values())[:1]:
            oldest.is_completed()  # Frees it if it is done, in case nobody waits for it.
        work = self._work_type(outputs, sample, timeout, self._futures)
        work.start_in_turn(functools.partial(self._number_and_start, work, call))
        return self._hand_out(work, timeout)

    def _number_and_start(self, work: Work, call: Call) -> None:
        if self._timed_out is not None:
            # The missing ranks may have skipped that operation, and would pair the wrong ones.
            raise dist.DistBackendError(f"This group is out of use. {self._timed_out}")
        number = self.collective_count
        if same_name := self._collectives.get(number - _NAME_COUNT):
            same_name.complete()
        self.collective_count += 1

        def finish(*results: object) -> None:
            # As on NCCL, waiting for one collective writes the outputs of all the earlier ones.
            for earlier_number, earlier in list(self._collectives.items()):
                if earlier_number >= number:
                    break
                earlier.complete()
            call.finish(*results)

        named = call._replace(finish=finish, scope=self._scope, name=str(number % _NAME_COUNT))
        work.start(named, functools.partial(self._note_end, self._collectives, number))
        self._collectives[number] = work

    def start_message(self, timeout: Timeout, call: Call, tensor: Tensor, tag: int) -> Work:
        """Start a send or a recv. They match by their tag, and then by their order."""
        number = next(self._message_numbers)
        work = self._work_type([tensor], None if tensor.is_cpu else tensor, timeout, None)
        named = call._replace(scope=self._scope, name=f"tag {tag}")
        work.start(named, functools.partial(self._note_end, self._messages, number))
        self._messages[number] = work
        if number % _NAME_COUNT == 0:
            for earlier in list(self._messages.values()):
                earlier.is_completed()  # Frees it if it is done, in case nobody waits for it.
        return self._hand_out(work, timeout)

    def _hand_out(self, work: Work, timeout: Timeout) -> Work:
        if timeout.has_tensors and not Communicator.has_carried_tensors:
            Communicator.has_carried_tensors = True
        if self.coalesced is not None:
            self.coalesced.append(work)
        return work

    def _note_end(self, works: dict[int, Work], number: int, timed_out: Exception | None) -> None:
        works.pop(number, None)
        self._timed_out = self._timed_out or timed_out

    def close(self) -> None:
        """Stop the thread, without waiting for other ranks, which may have failed."""
        self._futures.stop()
