"""What the Python programs that run as ranks share."""

from __future__ import annotations

import atexit
import os
from pathlib import Path
from typing import Iterable


def report(rank: int, case: str, values: Iterable[float]) -> None:
    """Print a line for jobs.py to read."""
    if rank == 0:
        print(" ".join(["result", case, *map(str, values)]), flush=True)


def join_torch() -> tuple[int, int]:
    """Set up torch.distributed under horovodrun, and return the rank and the size."""
    import torch.distributed as dist

    rank, size = int(os.environ["HOROVOD_RANK"]), int(os.environ["HOROVOD_SIZE"])
    store = Path(os.environ["GLOO_FOLDER"], "store").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=size)
    atexit.register(dist.destroy_process_group)
    return rank, size
