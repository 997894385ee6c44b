"""The thread that completes a group's futures, and so runs their callbacks.

A callback may start collectives, as PowerSGD's do. It runs on this thread, or at once in `then` if
its future is complete already, which differs between ranks. To give all ranks the same order, a
collective that the program starts while futures are pending is queued behind their callbacks.
"""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from typing import Any, Callable, Iterator

from horovod.common.life_cycle import shutdown

# How long to wait for a running callback. A wait for a missing rank ends at Horovod's shutdown.
_STOP_SECONDS = 1.0
_THREAD_NAME = "hvd-futures"

_Task = Callable[[], None]
_running: set[FutureThread] = set()


class FutureThread:
    """Runs tasks in order. The thread starts with the first."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock = threading.RLock()  # Reentrant, since a signal handler may use the group.
        self._unfinished = 0
        # The pending futures that no later collective has been queued behind.
        self._newest_futures: set[Any] = set()
        self._is_callback_late = False
        self._callbacks_began: float | None = None

    def is_current(self) -> bool:
        """Return whether the caller is this thread."""
        return threading.current_thread() is self._thread

    def is_idle(self) -> bool:
        """Return whether no task is queued or running."""
        return not self._unfinished

    def complete(self, future: Any, task: _Task) -> None:
        """Run `task`, which completes `future`."""
        if threading.current_thread().name == _THREAD_NAME:
            # A callback of any group may wait for this future, and hold up what it needs.
            task()
            return

        def run() -> None:
            task()
            self._is_callback_late = False
            with self._lock:
                self._newest_futures.discard(future)

        with self._lock:
            self._newest_futures.add(future)
            self._submit(run)

    @contextlib.contextmanager
    def running_callbacks(self) -> Iterator[None]:
        """Time the callbacks that the caller runs, if it is this thread."""
        is_outermost = self.is_current() and self._callbacks_began is None
        if is_outermost:
            self._callbacks_began = time.monotonic()
        yield
        if is_outermost:
            self._callbacks_began = None

    def seconds_in_callbacks(self) -> float:
        """Return for how long this thread has been running the callbacks of one future."""
        began = self._callbacks_began
        return 0 if began is None else time.monotonic() - began

    def defer(self, start: _Task) -> bool:
        """Queue the start of a collective and return True, unless the caller may start it now."""
        if self.is_current():
            if self._is_callback_late:
                raise RuntimeError(
                    "A future's callback starts a collective, but was added after the group's next "
                    "collective had been started, so the ranks would run them in different orders. "
                    "Call `then` right after `get_future`"
                )
            return False
        with self._lock:
            if not self._unfinished:
                return False
            while self._newest_futures:
                self._newest_futures.pop().add_done_callback(self._note_late_callbacks)
            self._submit(start)
        return True

    def stop(self) -> None:
        """Stop the thread after the tasks that are queued."""
        with self._lock:
            thread = self._thread
            self._tasks.put(None)
        if thread is not None and not self.is_current():
            thread.join(_STOP_SECONDS)

    def _note_late_callbacks(self, _future: object) -> None:
        """Run between a future's callbacks that were added in time, and those added later."""
        if self.is_current():
            self._is_callback_late = True

    def _submit(self, task: _Task) -> None:
        if self._thread is None:
            self._tasks = queue.SimpleQueue()
            self._thread = threading.Thread(target=self._serve, name=_THREAD_NAME, daemon=True)
            self._thread.start()
            _running.add(self)
        self._unfinished += 1
        self._tasks.put(task)

    def _serve(self) -> None:
        while True:
            task = self._tasks.get()
            if task is not None:
                task()
            with self._lock:
                self._unfinished -= task is not None
                if task is None and self._unfinished:
                    self._tasks.put(None)  # Tasks have come since `stop`.
                elif task is None:
                    self._thread = None
                    _running.discard(self)
                    return
            del task  # Otherwise its tensors would live until the next task.


def stop_threads() -> None:
    """Call it at exit. Python would kill the threads, which aborts the process inside PyTorch."""
    for each in list(_running):
        each.stop()
    if _running:
        shutdown()  # This fails the operations that they still wait for.
    for each in list(_running):
        each.stop()
