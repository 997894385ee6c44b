"""The timeline: a record of all ranks' operations, as Chrome trace JSON that Perfetto opens."""

from __future__ import annotations

import os

from horovod import _native
from horovod.common.layout import size


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Start recording a timeline of all ranks. Only rank 0's call counts.

    If a timeline is being recorded, a different path closes the old file, and the same path changes
    nothing. The recording goes on across `shutdown` and `init`. If the file cannot be written, a
    message is logged and the job continues.

    Args:
        file_path: Where to write, on the host of `horovodrun`. The file is valid JSON at all times.
        mark_cycles: Also mark each round of negotiation.

    Raises:
        ValueError: Horovod has not been initialized.
    """
    size()
    _native.start_timeline(os.fsencode(file_path), mark_cycles)


def stop_timeline() -> None:
    """Stop recording the timeline, and close its file, if there is one. Only rank 0's call counts.

    Raises:
        ValueError: Horovod has not been initialized.
    """
    size()
    _native.stop_timeline()
