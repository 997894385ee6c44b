"""What a rank holds of memory, descriptors and threads."""

import ctypes
import gc
import os
import sys
from typing import NamedTuple

from launcher_harness import process_field

import horovod.torch as hvd

LIBC = ctypes.CDLL(None)


class Usage(NamedTuple):
    resident_kib: int
    heap_kib: int
    python_blocks: int
    mappings: int
    descriptors: int
    threads: int


class HeapInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_uint * 10)]


def heap_kib():
    """The memory that malloc has handed out. Unlike resident memory, it ignores fragmentation."""
    mallinfo = LIBC.mallinfo
    mallinfo.restype = HeapInfo
    _, _, _, _, mapped, _, _, in_arenas, _, _ = mallinfo().counts
    return (mapped + in_arenas) // 1024


def count_own(kind):
    return len(os.listdir(f"/proc/self/{kind}"))


def measure():
    hvd.barrier()
    gc.collect()
    LIBC.malloc_trim(0)  # Free memory is not a leak.
    with open("/proc/self/maps") as maps:
        mappings = sum("/memfd:" in line for line in maps)
    memory = int(process_field("self", "RssAnon")), heap_kib(), sys.getallocatedblocks()
    usage = Usage(*memory, mappings, count_own("fd"), count_own("task"))
    hvd.barrier()  # Otherwise another rank's next messages would count.
    return usage
