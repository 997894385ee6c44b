"""A thread that reads one epoch after another into a bounded queue."""

from __future__ import annotations

import collections
import os
import threading
from typing import Any, Callable, Iterable

_data_version = 0


def invalidate_prefetched() -> None:
    """Invalidate all prefetched batches, because this rank's share of the data has changed."""
    global _data_version  # noqa: PLW0603
    _data_version += 1


class Prefetcher:
    """Starts its thread immediately. Only that thread calls `read_epoch`."""

    def __init__(self, read_epoch: Callable[[], Iterable[Any]], capacity: int) -> None:
        self._capacity = capacity
        self._pid = os.getpid()
        self._data_version = _data_version
        self._changed = threading.Condition()
        self._batches: collections.deque[Any] = collections.deque()
        self._error: BaseException | None = None
        self._is_stopped = False
        self._thread = threading.Thread(
            target=self._read, args=(read_epoch,), name="hvd-prefetch", daemon=True
        )
        self._thread.start()

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a forked child, which lacks the thread and must not use it."""
        return self._pid != os.getpid()

    @property
    def is_outdated(self) -> bool:
        """Whether the prefetched batches are invalid for a new epoch."""
        return self.is_inherited or self._data_version != _data_version

    def take(self) -> Any:
        """Return the next batch, or None at the end of an epoch and after `stop`.

        The reader's exception is raised after the batches that came before it.
        """
        with self._changed:
            self._changed.wait_for(
                lambda: self._batches or self._error is not None or self._is_stopped
            )
            if self._is_stopped:
                return None
            if not self._batches and self._error is not None:
                raise self._error
            self._changed.notify_all()
            return self._batches.popleft()

    def stop(self) -> None:
        """Drop the batches and join the thread, so that the data source can be used again."""
        with self._changed:
            self._is_stopped = True
            self._batches.clear()
            self._changed.notify_all()
        self._thread.join()

    def _read(self, read_epoch: Callable[[], Iterable[Any]]) -> None:
        try:
            while all(map(self._offer, read_epoch())) and self._offer(None):
                pass
        # Catch even SystemExit, or the training loop would wait forever.
        except BaseException as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _offer(self, batch: Any) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: len(self._batches) < self._capacity or self._is_stopped)
            if not self._is_stopped:
                self._batches.append(batch)
                self._changed.notify_all()
            return not self._is_stopped
