"""A rank that measures the memory and the steps of Adam on 100 million parameters.

Usage: time_sharding.py <samples> <1 | 2 | zero | plain>
"""

from __future__ import annotations

import re
import sys
import time
from pathlib import Path
from typing import Any

import torch
from python_ranks import join_torch, report
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import horovod.torch as hvd

LAYERS, WIDTH, BATCH = 25, 2000, 4
WARM_UP_STEPS = 2


def build(way: str, width: int) -> tuple[nn.Module, Any]:
    torch.manual_seed(0)
    model: nn.Module = nn.Sequential(*(nn.Linear(width, width) for _ in range(LAYERS)))
    if way == "zero":
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=1e-5)
    adam, names = torch.optim.Adam(model.parameters(), lr=1e-5), model.named_parameters()
    if way == "plain":
        return model, hvd.DistributedOptimizer(adam, names)
    return model, hvd.ShardedOptimizer(adam, names, stage=int(way))


def time_step(model: nn.Module, optimizer: Any, width: int) -> float:
    inputs = torch.full((BATCH, width), 1.0 + hvd.rank())
    hvd.barrier()
    start = time.perf_counter()
    optimizer.zero_grad()
    (model(inputs) - 1).square().mean().backward()
    optimizer.step()
    return of_worst_rank(time.perf_counter() - start)


def of_worst_rank(value: float) -> float:
    return float(hvd.allreduce(torch.tensor(value, dtype=torch.float64), op=hvd.Max))


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def bytes_of_peers() -> int:
    """Return what the resident size counts twice: the pages that are in other ranks' heaps.

    Those are the mappings that a child does not inherit, which the kernel marks with "dc".
    """
    pattern = r"hvd-heap.*?^Rss: *(\d+).*?^VmFlags:([^\n]*)"
    found = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.DOTALL | re.MULTILINE)
    return 1024 * sum(int(size) for size, flags in found if "dc" in flags.split())


def main() -> None:
    samples, way = int(sys.argv[1]), sys.argv[2]
    torch.set_num_threads(1)
    hvd.init()
    join_torch()
    time_step(*build(way, 8), 8)  # So that the code which it loads is not counted.
    before = resident_bytes("VmRSS")
    model, optimizer = build(way, WIDTH)
    seconds = [time_step(model, optimizer, WIDTH) for _ in range(WARM_UP_STEPS + samples)]
    peak = of_worst_rank(resident_bytes("VmHWM") - before - bytes_of_peers())
    count = sum(each.numel() for each in model.parameters())
    with torch.no_grad():
        output = float(model(torch.ones(WIDTH)).mean())
    report(hvd.rank(), "step", seconds[WARM_UP_STEPS:])
    for case, value in (
        ("memory", peak),
        ("peers", of_worst_rank(bytes_of_peers())),
        ("parameters", count),
        ("output", output),
    ):
        report(hvd.rank(), case, [value])


if __name__ == "__main__":
    main()
