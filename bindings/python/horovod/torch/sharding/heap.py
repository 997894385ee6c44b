"""Gives the memory of freed gradients back to the system.

PyTorch asks for aligned memory, for which glibc needs a hole larger than the request. So the hole
of one gradient may not serve the next, and the heap would grow as if none had been freed.
"""

from __future__ import annotations

import ctypes

# Pages that are given back cost a fault at their next use, so small models keep theirs.
_LARGEST_HOLES = 32 << 20
_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda padding: 0)


class HeapTrimmer:
    """Counts what one backward pass frees."""

    def __init__(self) -> None:
        self._holes = 0

    def note_freed(self, host_bytes: int) -> None:
        """Trim the heap if there is enough to gain."""
        self._holes += host_bytes
        if self._holes >= _LARGEST_HOLES:
            self._holes = 0
            _trim(ctypes.c_size_t(0))
