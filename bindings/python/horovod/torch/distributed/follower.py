"""A thread that waits for operations, since a future has nobody else to complete it."""

from __future__ import annotations

import atexit
import queue
import threading
from typing import Callable

# For a callback that is running. A wait for a rank that never comes ends with Horovod's shutdown.
_PARTING_SECONDS = 1.0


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
