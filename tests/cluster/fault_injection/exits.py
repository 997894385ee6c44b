"""Ways for a worker to crash or exit by itself. A signal tells it which one, and when."""

from __future__ import annotations

import ctypes
import os
import resource
import signal
import sys
from typing import Callable

LAST_WORDS = "these are my last words"


def _crash() -> None:
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)
    ctypes.string_at(0)


def _use_a_gibibyte() -> None:
    _ = b"x" * 2**30


_ENDINGS: dict[str, Callable[[], None]] = {
    "crash": _crash,
    "use memory": _use_a_gibibyte,
    "exit 7": lambda: sys.exit(7),
    "exit 0": lambda: sys.exit(0),
    "_exit 0": lambda: os._exit(0),
}


def signal_for(ending: str) -> int:
    return signal.SIGRTMIN + list(_ENDINGS).index(ending)


def install_exit_signals() -> None:
    def end(number: int, _frame: object) -> None:
        os.write(2, f"{LAST_WORDS}\n".encode())
        list(_ENDINGS.values())[number - signal.SIGRTMIN]()

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for ending in _ENDINGS:
        signal.signal(signal_for(ending), end)
