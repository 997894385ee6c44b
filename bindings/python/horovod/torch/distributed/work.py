"""torch.distributed's `Work` for an operation in flight, and the thread that completes futures."""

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
from horovod.torch.streams import ProducerStream

_MAX_POLL_SECONDS = 0.005
_DONE = object()
# How long to wait for a running callback. A wait for a missing rank ends at Horovod's shutdown.
_STOP_SECONDS = 1.0


class Work(dist.Work):
    """An operation in flight. Any thread may wait, repeatedly, and every wait releases the GIL."""

    def __init__(
        self,
        outputs: Sequence[Tensor],
        run_in_background: Callable[[Callable[[], None]], None],
        on_end: Callable[[], object],
    ) -> None:
        """`run_in_background` runs a wait on another thread."""
        super().__init__()
        self.source: int | None = None
        self._outputs, self._run_in_background, self._on_end = (
            list(outputs),
            run_in_background,
            on_end,
        )
        self._lock = threading.RLock()  # Reentrant, since signal handlers run during a wait.
        self._is_completing = False
        self._handle: int | None = None
        self._error: Exception | None = None
        self._future: Any = None
        self._producer: ProducerStream | None = None

    def start(self, call: Call, scope: str, name: str, sample: Tensor | None) -> None:
        """Start `call` on the current stream. `sample` is one of its tensors, if on a GPU."""

        def finish(*results: object) -> object:
            call.finish(*results)
            return _DONE

        self._producer = None if sample is None else ProducerStream(sample)
        self._handle = call._replace(finish=finish, scope=scope, name=name).start()

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        """Wait until the current stream may use the result. A timeout of zero means no limit."""
        if timeout:
            self._await_within(timeout.total_seconds())
        if not self.complete():
            raise RuntimeError("A signal handler cannot wait for the operation that it interrupted")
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
        handle = self._handle
        if handle is not None:
            with contextlib.suppress(ValueError):  # Another thread has just consumed the handle.
                if not poll(handle):
                    return False
            return self.complete()
        return True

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
        """Return the sender of what was received, as a rank of the group."""
        if self.source is None:
            raise ValueError("Only the work of a recv has a source rank")
        return self.source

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
                with self._own_stream():
                    ended.set_result(None)

            if self._handle is None:
                announce()
            else:
                self._run_in_background(announce)
        return self._future

    def complete(self) -> bool:
        """Wait until the outputs are written, and keep any error for `wait`.

        Returns:
            False, without waiting, if called from a signal handler that interrupted this method.
        """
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

    def _finish(self, handle: int) -> None:
        # Wait separately, so that a signal handler's exception is not stored as the operation's
        # error.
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
        producer = self._producer
        return contextlib.nullcontext() if producer is None else torch.cuda.stream(producer.stream)

    def _await_within(self, seconds: float) -> None:
        start = time.monotonic()
        while not self.is_completed():
            waited = time.monotonic() - start
            if waited >= seconds:
                raise dist.DistBackendError(
                    f"The operation has not finished within {seconds:g} s, and goes on. "
                    "`horovodrun --status` shows which ranks it waits for"
                )
            time.sleep(min(waited / 8, _MAX_POLL_SECONDS))


class WaitThread:
    """Runs waits in order, so that callbacks start operations in the same order on all ranks."""

    def __init__(self) -> None:
        self._waits: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def run_in_background(self, wait: Callable[[], None]) -> None:
        """Run `wait` on the thread, which starts at the first call."""
        if threading.current_thread() is self._thread:
            wait()  # Run it now: a callback may wait for this future, which would deadlock.
            return
        with self._lock:
            if self._thread is None:
                self._waits = queue.SimpleQueue()
                self._thread = threading.Thread(
                    target=_serve, args=(self._waits,), name="hvd-futures", daemon=True
                )
                self._thread.start()
                # Stop the thread before Python kills it at exit, which aborts the process if it is
                # inside PyTorch.
                atexit.register(self.stop)
            self._waits.put(wait)

    def stop(self) -> None:
        """Stop the thread after the waits that are queued."""
        with self._lock:
            thread, self._thread = self._thread, None
            self._waits.put(None)
        atexit.unregister(self.stop)
        if thread is not None and thread is not threading.current_thread():
            thread.join(_STOP_SECONDS)


def _serve(waits: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    while (wait := waits.get()) is not None:
        wait()
        del wait  # Otherwise its tensors would live until the next wait.
