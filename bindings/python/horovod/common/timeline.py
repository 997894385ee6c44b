"""Records what rank 0's operations do, as Chrome trace JSON that Perfetto opens."""

from __future__ import annotations

import os

from horovod import _native
from horovod.common.layout import size


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Start recording. Only rank 0 writes, and the other ranks need not call this.

    A new path ends the old file, and the current one changes nothing. A file that cannot be
    written is logged, and the job goes on.

    Args:
        file_path: Where to write. The file is valid JSON at all times.
        mark_cycles: Also mark each round of negotiation.

    Raises:
        ValueError: Horovod has not been initialized.
    """
    size()
    _native.start_timeline(os.fsencode(file_path), mark_cycles)


def stop_timeline() -> None:
    """Stop recording, if it is on, and close the file.

    Raises:
        ValueError: Horovod has not been initialized.
    """
    size()
    _native.stop_timeline()
