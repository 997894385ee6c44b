"""A rank that times our allreduce and torch.distributed's by turns. run.py starts it.

Usage: time_allreduce.py <result file> <samples>
"""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path
from typing import Any, Callable, List

import torch
import torch.distributed as dist
from torch import Tensor
from workloads import WORKLOADS, Workload

import horovod.torch as hvd

# Sums the tensors over the ranks, as many times as the workload says, and returns the results.
Contender = Callable[[Workload, List[Tensor]], List[Tensor]]

WARM_UP_SAMPLES = 2


def sum_with_roundel(workload: Workload, tensors: list[Tensor]) -> list[Tensor]:
    if len(tensors) > 1:
        named = [(f"gradient.{index}", tensor) for index, tensor in enumerate(tensors)]
        for _ in range(workload.calls):
            handles = [hvd.allreduce_async_(each, name=name, op=hvd.Sum) for name, each in named]
            for handle in handles:
                hvd.synchronize(handle)
        return tensors
    (tensor,) = tensors
    allreduce = hvd.allreduce_ if workload.in_place else hvd.allreduce
    for _ in range(workload.calls):
        tensor = allreduce(tensor, op=hvd.Sum)
    return [tensor]


def sum_with_torch(workload: Workload, tensors: list[Tensor]) -> list[Tensor]:
    if len(tensors) > 1:
        for _ in range(workload.calls):
            works: list[Any] = [dist.all_reduce(each, async_op=True) for each in tensors]
            for work in works:
                work.wait()
        return tensors
    (tensor,) = tensors
    for _ in range(workload.calls):
        tensor = tensor if workload.in_place else tensor.clone()
        dist.all_reduce(tensor)
    return [tensor]


CONTENDERS: dict[str, Contender] = {"roundel": sum_with_roundel, "torch": sum_with_torch}


def take_sample(workload: Workload, name: str, patterns: list[Tensor]) -> float:
    """Return the seconds that one call took on the slowest rank."""
    tensors = [pattern * (hvd.rank() + 1) for pattern in patterns]
    # Lines the ranks up, and wakes the contender's threads after the other one's turn.
    CONTENDERS[name](workload._replace(calls=3), [torch.zeros(1)])
    start = time.perf_counter()
    results = CONTENDERS[name](workload, tensors)
    seconds = time.perf_counter() - start
    # Before the check, which would take the cores from ranks that are still being timed.
    slowest: float = max(hvd.allgather_object(seconds))

    # Each call sums the results of the last, so this checks them all. For a power of two of ranks
    # the values are exact.
    factor = float(sum(range(1, hvd.size() + 1)) * hvd.size() ** (workload.calls - 1))
    for result, pattern in zip(results, patterns):
        if not (torch.equal(result, pattern * factor) and result.isfinite().all()):
            sys.exit(f"{name} got a wrong sum for {workload.title}")
    return slowest / workload.calls


def measure(workload: Workload, samples: int) -> dict[str, list[float]]:
    generator = torch.Generator().manual_seed(0)
    patterns = [torch.randint(1, 100, (n,), generator=generator).float() for n in workload.lengths]
    seconds: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    for index in range(WARM_UP_SAMPLES + samples):
        for name in sorted(CONTENDERS, reverse=index % 2 == 1):
            seconds[name].append(take_sample(workload, name, patterns))
    return {name: times[WARM_UP_SAMPLES:] for name, times in seconds.items()}


def main() -> None:
    result_file, samples = Path(sys.argv[1]), int(sys.argv[2])
    hvd.init()
    store = result_file.with_suffix(".store").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=hvd.rank(), world_size=hvd.size())
    results = {each.title: measure(each, samples) for each in WORKLOADS if each.ranks == hvd.size()}
    dist.destroy_process_group()
    if hvd.rank() == 0:
        result_file.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
