"""An operation in flight, as torch.distributed sees one.

A thread that waits for operations, since a future has nobody else to complete it.
"""

from __future__ import annotations

import atexit
import contextlib
import queue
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
from horovod.torch.streams import Origin

_LONGEST_NAP_SECONDS = 0.005
_DONE = object()
# For a callback that is running. A wait for a rank that never comes ends with Horovod's shutdown.
_PARTING_SECONDS = 1.0


class Work(dist.Work):
    """Any thread may wait, any number of times. Every wait here releases the GIL."""

    def __init__(
        self,
        outputs: Sequence[Tensor],
        follow: Callable[[Callable[[], None]], None],
        on_end: Callable[[], object],
    ) -> None:
        """`follow` runs a wait without holding up the caller."""
        super().__init__()
        self.source: int | None = None
        self._outputs, self._follow, self._on_end = list(outputs), follow, on_end
        self._lock = threading.RLock()  # Signal handlers run within a wait.
        self._is_settling = False
        self._handle: int | None = None
        self._error: Exception | None = None
        self._future: Any = None
        self._origin: Origin | None = None

    def start(self, call: Call, scope: str, name: str, sample: Tensor | None) -> None:
        """Start `call` on the current stream. `sample` is one of its tensors, if on a GPU."""

        def finish(*results: object) -> object:
            call.finish(*results)
            return _DONE

        self._origin = None if sample is None else Origin(sample)
        self._handle = call._replace(finish=finish, scope=scope, name=name).start()

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        """Wait for the result, which the current stream may then use. Zero means no limit."""
        if timeout:
            self._await_within(timeout.total_seconds())
        if not self.settle():
            raise RuntimeError("A signal handler cannot wait for the operation that it interrupted")
        if self._error is not None:
            raise self._error
        if self._origin is not None:
            self._origin.hand_over(*(each for each in self._outputs if not each.is_sparse))
        return True

    def synchronize(self) -> None:
        """Wait as `wait` does."""
        self.wait()

    def block_current_stream(self) -> None:
        """Wait as `wait` does."""
        self.wait()

    def is_completed(self) -> bool:
        """Return whether it has succeeded or failed, so that `wait` will not block."""
        handle = self._handle
        if handle is not None:
            with contextlib.suppress(ValueError):  # Another thread has just consumed the handle.
                if not poll(handle):
                    return False
            return self.settle()
        return True

    def is_success(self) -> bool:
        """Return whether it has not failed so far."""
        return self.exception() is None

    def exception(self) -> Exception | None:
        """Return the error, if it has failed."""
        return self._error if self.is_completed() else None

    def result(self) -> list[Tensor]:
        """Wait, and return the outputs."""
        self.wait()
        return self._outputs

    def source_rank(self) -> int:
        """Return the sender of what was received, as a rank of the group."""
        if self.source is None:
            raise ValueError("Only the work of a recv has a source rank")
        return self.source

    def get_future(self) -> Any:
        """Return a future of the outputs."""
        if self._future is None:
            origin = self._origin
            # With a device, the streams of its readers wait for that of whoever completes it.
            devices: Any = None if origin is None else [torch.device("cuda", origin.device)]
            ended: Any = torch.futures.Future(devices=devices)
            # Only an exception from a callback is one to native code, such as DDP's.
            self._future = ended.then(lambda _: self.result())

            def announce() -> None:
                self.settle()
                with self._own_stream():
                    ended.set_result(None)

            if self._handle is None:
                announce()
            else:
                self._follow(announce)
        return self._future

    def settle(self) -> bool:
        """Wait until the outputs are written, and keep any error for `wait`.

        Returns:
            False, at once, to a signal handler that has interrupted this.
        """
        with self._lock:
            if self._is_settling:
                return False
            try:
                self._is_settling = True
                if self._handle is not None:
                    self._finish(self._handle)
            finally:
                self._is_settling = False
        return True

    def _finish(self, handle: int) -> None:
        # Apart, so that what a signal handler raises is not taken for the operation's error.
        with contextlib.suppress(HorovodInternalError):
            _native.wait(handle)
        try:
            with self._own_stream():
                if synchronize(handle) is not _DONE:
                    raise HorovodInternalError("Horovod was shut down during this operation")
        except (RuntimeError, ValueError) as error:
            self._error = error
            _native.release(handle)
        self._handle = None
        self._on_end()

    def _own_stream(self) -> ContextManager[object]:
        origin = self._origin
        return contextlib.nullcontext() if origin is None else torch.cuda.stream(origin.stream)

    def _await_within(self, seconds: float) -> None:
        start = time.monotonic()
        while not self.is_completed():
            waited = time.monotonic() - start
            if waited >= seconds:
                raise dist.DistBackendError(
                    f"The operation has not finished within {seconds:g} s, and goes on. "
                    "`horovodrun --status` shows which ranks it waits for"
                )
            time.sleep(min(waited / 8, _LONGEST_NAP_SECONDS))


class Follower:
    """Runs waits in order, so that callbacks start their operations in one order on all ranks."""

    def __init__(self) -> None:
        self._waits: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def follow(self, wait: Callable[[], None]) -> None:
        """Have `wait` run."""
        if threading.current_thread() is self._thread:
            wait()  # A callback may wait for this future, and would wait for its own thread.
            return
        with self._lock:
            if self._thread is None:
                self._waits = queue.SimpleQueue()
                self._thread = threading.Thread(
                    target=_serve, args=(self._waits,), name="hvd-futures", daemon=True
                )
                self._thread.start()
                # Python would end it wherever it is, and inside PyTorch that aborts the process.
                atexit.register(self.stop)
            self._waits.put(wait)

    def stop(self) -> None:
        """Let the thread end after the waits that it has."""
        with self._lock:
            thread, self._thread = self._thread, None
            self._waits.put(None)
        atexit.unregister(self.stop)
        if thread is not None and thread is not threading.current_thread():
            thread.join(_PARTING_SECONDS)


def _serve(waits: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    while (wait := waits.get()) is not None:
        wait()
        del wait  # Or its tensors would live until the next one.
