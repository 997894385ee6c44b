"""The timeline: a record of rank 0's operations, as Chrome trace JSON that Perfetto opens."""

from __future__ import annotations

import os

from horovod import _native
from horovod.common.layout import size


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Start recording a timeline. Only rank 0 writes it, so the other ranks need not call this.

    If a timeline is being recorded, a different path closes the old file, and the same path changes
    nothing. If the file cannot be written, a message is logged and the job continues.

    Args:
        file_path: Where to write. The file is valid JSON at all times.
        mark_cycles: Also mark each round of negotiation.

    Raises:
        ValueError: Horovod has not been initialized.
    """
    size()
    _native.start_timeline(os.fsencode(file_path), mark_cycles)


def stop_timeline() -> None:
    """Stop recording the timeline, and close its file. Without a timeline this does nothing.

    Raises:
        ValueError: Horovod has not been initialized.
    """
    size()
    _native.stop_timeline()
