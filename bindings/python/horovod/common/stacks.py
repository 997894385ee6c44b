"""Reports the stack of each Python thread, for `horovodrun --status --stacks`."""

from __future__ import annotations

import atexit
import faulthandler
import functools
import gc
import os
import signal
import sys
import threading
from types import FrameType

from horovod import _native

_MAX_FRAMES = 100  # The limit and the output format are those of faulthandler.


def offer_stacks() -> None:
    """Answer the launcher's requests from now until the interpreter exits."""
    _offer_once_in(os.getpid())


@functools.lru_cache(maxsize=None)
def _offer_once_in(pid: int) -> None:
    atexit.register(_native.withdraw_stacks)
    _native.offer_stacks(_describe_threads, _register_faulthandler())


@functools.lru_cache(maxsize=None)  # A forked child inherits the handler.
def _register_faulthandler() -> int:
    """Register faulthandler on a free signal, and return that signal, or 0 if none is free.

    The extension calls this handler when it cannot get the GIL.
    """
    # Start in the middle, since programs pick real-time signals from either end of the range.
    for number in range((signal.SIGRTMIN + signal.SIGRTMAX) // 2, signal.SIGRTMAX):
        if signal.getsignal(number) == signal.SIG_DFL:
            faulthandler.register(number, file=2, all_threads=True)
            return number
    return 0


def _describe_threads() -> bytes:
    # Garbage collection would run the program's finalizers on this thread, and inside
    # `_current_frames` it can deadlock Python 3.11.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        stacks = [_describe(names.get(key, hex(key)), frame) for key, frame in frames.items()]
        return "\n".join(reversed(stacks)).encode(errors="backslashreplace")
    finally:
        if was_collecting:
            gc.enable()


def _describe(thread: str, frame: FrameType | None) -> str:
    lines = [f"Thread {thread} (most recent call first):\n"]
    while frame is not None and len(lines) <= _MAX_FRAMES:
        code = frame.f_code
        lines.append(f'  File "{code.co_filename}", line {frame.f_lineno} in {code.co_name}\n')
        frame = frame.f_back
    return "".join(lines) + ("" if frame is None else "  ...\n")
