"""What the Python programs that run as ranks share."""

from __future__ import annotations

import atexit
import os
import statistics
from pathlib import Path
from typing import Callable, Iterable, Mapping, TypeVar

_Trainer = TypeVar("_Trainer")
_WARM_UP_SAMPLES = 2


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


def take_turns(
    trainers: Mapping[str, _Trainer], samples: int, time_steps: Callable[[_Trainer], float]
) -> dict[str, list[float]]:
    """Return each trainer's seconds per step, without the samples that warm it up."""
    seconds: dict[str, list[float]] = {way: [] for way in trainers}
    for sample in range(_WARM_UP_SAMPLES + samples):
        for way in sorted(trainers, reverse=sample % 2 == 1):
            seconds[way].append(time_steps(trainers[way]))
    return {way: times[_WARM_UP_SAMPLES:] for way, times in seconds.items()}


def report_added(rank: int, case: str, seconds: Mapping[str, list[float]], peer: str) -> None:
    """Report what "hvd" adds to "alone", and what the best of the other ways does."""
    report(rank, f"{case}/alone", seconds["alone"])
    # Compare each sample with its neighbour in time, since the machine's speed drifts.
    added = {
        way: [with_it - without for with_it, without in zip(times, seconds["alone"])]
        for way, times in seconds.items()
        if way != "alone"
    }
    report(rank, case, added.pop("hvd"))
    report(rank, f"{case}/{peer}", min(added.values(), key=statistics.median))
