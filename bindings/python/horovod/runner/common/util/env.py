"""Reads what a launcher has told this process, without joining the job."""

from __future__ import annotations

import os

_PREFIXES = ("HOROVOD", "OMPI_COMM_WORLD", "PMI")


def get_env_rank_and_size() -> tuple[int, int]:
    """Return the rank and size that horovodrun, Open MPI or PMI has set, or else (0, 1).

    Raises:
        RuntimeError: Only one variable of a pair is set.
    """
    for prefix in _PREFIXES:
        rank, size = os.environ.get(f"{prefix}_RANK"), os.environ.get(f"{prefix}_SIZE")
        if rank and size:
            return int(rank), int(size)
        if rank or size:
            raise RuntimeError(
                f"Only one of {prefix}_RANK and {prefix}_SIZE is set; set both, or neither"
            )
    return 0, 1
