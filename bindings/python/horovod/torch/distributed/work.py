"""torch.distributed's `Work` for an operation in flight."""

from __future__ import annotations

import contextlib
import threading
import time
from datetime import timedelta
from typing import Any, Callable, ContextManager, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from horovod import _native
from horovod.common.exceptions import HorovodInternalError
from horovod.common.waiting import poll, synchronize
from horovod.torch.collectives.call import Call
from horovod.torch.distributed.futures import FutureThread
from horovod.torch.distributed.timeouts import Timeout
from horovod.torch.internals import begin_profiler_event
from horovod.torch.streams import ProducerStream

_MAX_POLL_SECONDS = 0.005
_CHECK_SECONDS = 1.0


class Work(dist.Work):
    """An operation in flight. Any thread may wait, repeatedly, and every wait releases the GIL."""

    def __init__(
        self,
        outputs: Sequence[Tensor],
        sample: Tensor | None,
        timeout: Timeout,
        futures: FutureThread | None,
    ) -> None:
        """Prepare for an operation on the current stream.

        Args:
            outputs: The tensors that it writes.
            sample: One of its tensors, if they are on a GPU.
            timeout: Counts from the start of a collective, and from each wait for a message.
            futures: The group's thread. A message has none, since messages finish in any order.
        """
        super().__init__()
        self._outputs, self._timeout, self._futures = list(outputs), timeout, futures
        self._producer = None if sample is None else ProducerStream(sample)
        self._lock = threading.RLock()  # Reentrant, since signal handlers run during a wait.
        self._is_completing = False
        self._deferral: threading.Event | None = None
        self._started_at = 0.0
        self._handle: int | None = None
        self._value: object = None
        self._error: Exception | None = None
        self._future: Any = None
        self._profiled = begin_profiler_event(f"hvd:{timeout.operation}")

    def start(self, call: Call, on_end: Callable[[Exception | None], object]) -> None:
        """Start the operation. `on_end` will get the error if it times out, and otherwise None."""
        finish, self._on_end = call.finish, on_end
        self._started_at = time.monotonic()
        # The tuple tells this result from the None of a handle that a shutdown has removed.
        self._handle = call._replace(finish=lambda *results: (finish(*results),)).start()

    def start_in_turn(self, start: Callable[[], None]) -> None:
        """Call `start` now, or after the callbacks of the group's pending futures."""
        assert self._futures is not None
        if self._futures.is_idle():
            start()
            return
        deferral = self._deferral = threading.Event()

        def start_later() -> None:
            try:
                start()
            except Exception as error:
                self._error = self._error or error
            deferral.set()

        if not self._futures.defer(start_later):
            self._deferral = None
            start()

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        """Wait until the current stream may use the result. A timeout of zero means the group's."""
        if timeout:
            self._await_within(timeout.total_seconds())
        if not self.complete():
            raise RuntimeError(
                "A signal handler cannot wait for the operation that it interrupted, nor a "
                "future's callback for a collective that was started after it"
            )
        if self._error is not None:
            raise self._error
        if self._producer is not None:
            self._producer.sync_current_stream(
                *(each for each in self._outputs if not each.is_sparse)
            )
        return True

    def synchronize(self) -> None:
        """Wait as `wait` does."""
        self.wait()

    def block_current_stream(self) -> None:
        """Wait as `wait` does."""
        self.wait()

    def is_completed(self) -> bool:
        """Return whether the operation has succeeded or failed, so that `wait` will not block."""
        is_running = self._futures is not None and self._handle is not None
        is_overdue = is_running and time.monotonic() > self._started_at + self._timeout.seconds
        return (is_overdue or self._has_finished()) and self.complete()

    def is_success(self) -> bool:
        """Return whether the operation has not failed so far."""
        return self.exception() is None

    def exception(self) -> Exception | None:
        """Return the error, if the operation has failed."""
        return self._error if self.is_completed() else None

    def result(self) -> list[Tensor]:
        """Wait, and return the outputs."""
        self.wait()
        return self._outputs

    def source_rank(self) -> int:
        """Wait, and return the sender of what was received, as a rank of the group."""
        self.wait()
        if not isinstance(self._value, int):
            raise ValueError("Only the work of a recv has a source rank")
        return self._value

    def get_future(self) -> Any:
        """Return a future of the outputs."""
        if self._future is None:
            producer = self._producer
            # With `devices`, the streams that read the future wait for the stream that completes
            # it.
            devices: Any = None if producer is None else [torch.device("cuda", producer.device)]
            ended: Any = torch.futures.Future(devices=devices)
            # Use a callback: C++ code such as DDP's sees a future's exception only if a callback
            # raised it.
            self._future = ended.then(lambda _: self.result())

            def announce() -> None:
                self.complete()
                with self._own_stream(), futures.running_callbacks():
                    ended.set_result(None)
                if futures is not self._futures:
                    futures.stop()

            futures = self._futures or FutureThread()
            if self._handle is None and self._has_finished():
                announce()
            else:
                futures.complete(self._future, announce)
        return self._future

    def complete(self) -> bool:
        """Wait until the outputs are written, and keep any error for `wait`.

        Returns:
            False, without waiting, if the operation can finish only after the caller has returned.
        """
        if self._deferral is not None and not self._deferral.is_set():
            assert self._futures is not None
            if self._futures.is_current():
                return False
            while not self._deferral.wait(_CHECK_SECONDS):
                if error := self._timeout.check_callback(self._futures.seconds_in_callbacks()):
                    self._error = error
                    return True
        with self._lock:
            if self._is_completing:
                return False
            try:
                self._is_completing = True
                if self._handle is not None:
                    self._finish(self._handle)
            finally:
                self._is_completing = False
        return True

    def _has_finished(self) -> bool:
        if self._deferral is not None and not self._deferral.is_set():
            return False
        handle = self._handle
        try:
            return handle is None or poll(handle)
        except ValueError:  # Another thread has just consumed the handle.
            return True

    def _finish(self, handle: int) -> None:
        # Wait outside the `try`, so that a signal handler's exception is not stored as the
        # operation's error.
        start = time.monotonic() if self._futures is None else self._started_at
        self._error = timed_out = self._timeout.wait(handle, start)
        if timed_out is None or self._timeout.has_tensors:
            try:
                with self._own_stream():
                    outcome = synchronize(handle)
                if outcome is None:
                    raise HorovodInternalError("Horovod was shut down during this operation")
                (self._value,) = outcome
            except (RuntimeError, ValueError) as error:
                self._error = timed_out or error
                _native.release(handle)
        self._handle = None
        if self._profiled is not None:
            self._profiled.set_result(None)
        self._on_end(timed_out)

    def _own_stream(self) -> ContextManager[object]:
        producer = self._producer
        return contextlib.nullcontext() if producer is None else torch.cuda.stream(producer.stream)

    def _await_within(self, seconds: float) -> None:
        start = time.monotonic()
        while not self._has_finished():
            waited = time.monotonic() - start
            if waited >= seconds:
                raise dist.DistBackendError(
                    f"The operation has not finished within {seconds:g} s, and goes on. "
                    "`horovodrun --status` shows which ranks it waits for"
                )
            time.sleep(min(waited / 8, _MAX_POLL_SECONDS))


class CoalescedWork(dist.Work):
    """The operations of one `_coalescing_manager` block."""

    def __init__(self, parts: Sequence[Work]) -> None:
        super().__init__()
        self._parts = parts

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        """Wait for every part."""
        return all(part.wait(timeout) for part in self._parts)

    def is_completed(self) -> bool:
        """Return whether `wait` will not block."""
        return all(part.is_completed() for part in self._parts)
