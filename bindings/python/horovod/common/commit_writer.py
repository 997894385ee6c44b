"""Writes this rank's part of the last commit: in the background, and before the rank ends.

A snapshot never changes, so a thread can write it while training goes on. No write communicates,
so it works when the job is already falling apart.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import queue
import re
import signal
import threading
import time
from pathlib import Path
from types import FrameType
from typing import Any, Callable, Iterator

from horovod import _native
from horovod.common.durable import Writer
from horovod.common.exceptions import HorovodInternalError
from horovod.common.stored_commits import StoredCommit, delete_old_commits, is_locked_for_us

# These two ask a program to end, so the write comes before the script's own handler too.
_ENDING_SIGNALS = signal.SIGTERM, signal.SIGINT
# These end a program that has no handler for them, as when a scheduler warns it.
_OTHER_SIGNALS = signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2
# After a signal, the main thread gets this long to finish a commit, or to leave native code.
_MAIN_THREAD_SECONDS = 2
_POLL_SECONDS = 0.005


@dataclasses.dataclass
class Part:
    """This rank's part of one commit."""

    commit: StoredCommit
    number: int
    writers: dict[str, Writer]
    is_last: bool = False  # The function has returned with this commit.
    is_agreed: bool = False  # All ranks have agreed to write it, and none is writing another.
    has_ended: bool = False
    has_failed: bool = False


class CommitWriter:
    """Owns the thread that writes, and the signal handlers.

    Attributes:
        last: This rank's part of the last commit, or None if it has nothing to write.
        has_lost_folder: Whether another job has taken the folder over.
    """

    def __init__(self, root: Path) -> None:
        self.last: Part | None = None
        self.has_lost_folder = False
        self._root = root
        self._queue: queue.SimpleQueue[Part | None] = queue.SimpleQueue()
        self._last_queued: Part | None = None
        self._process = os.getpid()
        self._former_handlers: dict[int, Any] = {}
        self._is_committing = False
        self._deferred: list[Callable[[], None]] = []

    @property
    def is_busy(self) -> bool:
        """Whether a write is under way."""
        return self._last_queued is not None and not self._last_queued.has_ended

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Return the context in which it works. However that ends, the last commit is written."""
        threading.Thread(target=self._write_queued, name="hvd-resume", daemon=True).start()
        with contextlib.ExitStack() as stack:
            stack.callback(self._queue.put, None)
            if threading.current_thread() is threading.main_thread():
                self._watch_signals(stack)
            stack.callback(self.write_and_wait)
            yield

    @contextlib.contextmanager
    def committing(self) -> Iterator[None]:
        """Return the context of a commit, which all ranks finish if one does."""
        self._is_committing = True
        try:
            yield
        finally:
            self._is_committing = False
            while self._deferred:
                self._deferred.pop()()

    def start_write(self) -> Part | None:
        """Queue the last commit. A signal handler may interrupt this, and queue it too."""
        last = self.last
        if last is not None and last.has_failed:
            last = self.last = Part(last.commit, last.number, last.writers, last.is_last)
        if last is not None:
            self._queue.put(last)
            self._last_queued = last
        return last

    def write_and_wait(self) -> None:
        """Write the last commit. This polls, since a signal handler must take no lock."""
        if os.getpid() != self._process:  # A forked child has no thread that writes.
            return
        part, interruption = self.start_write() or self._last_queued, None
        while part is not None and not part.has_ended:
            try:
                time.sleep(_POLL_SECONDS)
            except BaseException as error:  # Any signal handler may raise, as a data loader's does.
                interruption = error
        with contextlib.suppress(OSError):
            if part is not None and not part.has_failed and part.commit.is_complete():
                say(f"Wrote {part.commit.folder}")
        if interruption is not None:
            raise interruption

    def _write_queued(self) -> None:
        while (part := self._queue.get()) is not None:
            try:
                if not part.has_ended:
                    self._write(part)
                    part.writers = {}  # They hold the snapshot.
            except Exception as error:
                part.has_failed = True
                say(
                    f"WARNING: Cannot write {part.commit.folder}: {error}. A restart would "
                    "resume from the last commit that was written"
                )
            part.has_ended = True

    def _write(self, part: Part) -> None:
        if not is_locked_for_us(self._root):
            self.has_lost_folder = self._root.exists()
            raise OSError(f"{self._root} has been removed, or another job has taken it over")
        if part.number == 0:
            delete_old_commits(part.commit.folder.parent, part.commit.number, part.is_agreed)
        if part.number == 0 and part.is_last:
            part.commit.mark_as_last()
        part.commit.write_part(part.number, part.writers)

    # ---- Signals ----

    def _watch_signals(self, stack: contextlib.ExitStack) -> None:
        # Python does not know of a handler that native code has installed, such as faulthandler's.
        status = re.search(
            r"SigCgt:\s*(\w+)", Path("/proc/self/status").read_text(errors="replace")
        )
        caught = int(status[1], 16) if status else 0
        numbers = [*_ENDING_SIGNALS, *(n for n in _OTHER_SIGNALS if not caught >> (n - 1) & 1)]
        handler = self._on_signal
        for number in (each for each in numbers if signal.getsignal(each) != signal.SIG_IGN):
            self._former_handlers[number] = signal.getsignal(number) or signal.SIG_DFL
            signal.signal(number, handler)

        reading, writing = os.pipe()
        os.set_blocking(writing, False)
        threading.Thread(target=self._back_up_handler, args=[reading], daemon=True).start()
        if (former := signal.set_wakeup_fd(writing)) != -1:
            signal.set_wakeup_fd(former)  # It belongs to an event loop.

        @stack.callback
        def restore() -> None:
            if (present := signal.set_wakeup_fd(-1)) != writing:
                signal.set_wakeup_fd(present)
            os.write(writing, b"\0")
            os.close(writing)
            for number, former in self._former_handlers.items():
                if signal.getsignal(number) is handler:
                    signal.signal(number, former)

    def _back_up_handler(self, wakeups: int) -> None:
        """Write after a signal even if the main thread is stuck, as in a TensorFlow graph."""
        with open(wakeups, "rb", buffering=0) as pipe:
            while (number := pipe.read(1)) not in (b"", b"\0"):
                if number[0] in self._former_handlers:
                    time.sleep(_MAIN_THREAD_SECONDS)
                    self.start_write()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        former = self._former_handlers[number]
        is_fatal = former == signal.SIG_DFL
        last = self.last if os.getpid() == self._process else None
        is_sharded = last is not None and last.commit.parts > 1
        if is_fatal:  # A data loader's handler would raise as its workers die, even in a commit.
            signal.signal(signal.SIGCHLD, lambda *_: None)
        if self._is_committing and is_sharded:
            # Other ranks may finish this commit, and all must write their parts of the same one.
            self._deferred.append(lambda: self._on_signal(number, frame))
            return
        try:
            if is_fatal and is_sharded:
                # Other ranks may be waiting for this one where Python runs no signal handler.
                self.start_write()
                with contextlib.suppress(HorovodInternalError, ValueError):
                    _native.abort(f"got {signal.Signals(number).name}")
            self.write_and_wait()
        finally:
            if is_fatal:
                signal.signal(number, signal.SIG_DFL)
                os.kill(os.getpid(), number)
            else:
                former(number, frame)


def say(text: str) -> None:
    """Write a line to stderr, without the lock of `print`, which a signal may find taken."""
    with contextlib.suppress(OSError):
        os.write(2, os.fsencode(f"horovod: {text}\n"))
