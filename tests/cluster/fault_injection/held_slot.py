"""Keeps a rank in the middle of copying its tensor into a slot of shared memory.

One page of the tensor is unreadable, and the handler for the fault only naps and tries again.
"""

from __future__ import annotations

import atexit
import ctypes
import mmap
import signal
import threading
import time
from pathlib import Path

from fault_injection.operations import sum_at

_PROT_NONE = 0


def hold_a_slot(count: int, name: str) -> None:
    """Start an allreduce on another thread, and return once that is blocked in the copy."""
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    address = libc.mmap(None, 8 * count, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
    # In the part of rank 0, which every other rank copies out.
    page = ctypes.c_void_p(address + 2 * mmap.PAGESIZE)
    libc.mprotect(page, mmap.PAGESIZE, _PROT_NONE)
    atexit.register(libc.mprotect, page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE)
    libc.signal(signal.SIGSEGV, libc.usleep)
    thread = threading.Thread(target=sum_at, args=(address, count, name), daemon=True)
    thread.start()
    while not _is_in_handler(thread):
        time.sleep(0.001)


def _is_in_handler(thread: threading.Thread) -> bool:
    status = Path(f"/proc/self/task/{thread.native_id}/status").read_text()
    return int(status.split("SigBlk:")[1].split()[0], 16) == 1 << (signal.SIGSEGV - 1)
