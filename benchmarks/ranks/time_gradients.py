"""Prints the processor time that DistributedOptimizer and DDP add to a step, in a job of one rank.

Run it without a launcher. The layers are tiny, so the time is that of the bookkeeping alone.
"""

from __future__ import annotations

import os
import statistics
import time
from typing import Callable

import torch
import torch.distributed as dist
from torch import nn

import horovod.torch as hvd

FEW_LAYERS, MANY_LAYERS = 1, 100
SAMPLES = 500


def make_step(contender: str, layers: int) -> Callable[[], float]:
    """Return a function that takes a step, and returns its seconds."""
    model: nn.Module = nn.Sequential(*(nn.Linear(16, 16) for _ in range(layers)))
    optimizer: torch.optim.Optimizer = torch.optim.SGD(model.parameters(), 1e-3, foreach=True)
    if contender == "Roundel":
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    elif contender == "DDP":
        model = nn.parallel.DistributedDataParallel(model)
    batch = torch.randn(4, 16)

    def step() -> float:
        start = time.process_time()
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()
        return time.process_time() - start

    return step


def measure(layers: int) -> dict[str, float]:
    """Return the microseconds that each contender adds. They take turns."""
    steps = {name: make_step(name, layers) for name in ("alone", "Roundel", "DDP")}
    rounds = [{name: step() for name, step in steps.items()} for _ in range(SAMPLES)]
    medians = {name: 1e6 * statistics.median(each[name] for each in rounds) for name in steps}
    return {name: medians[name] - medians["alone"] for name in ("Roundel", "DDP")}


def main() -> None:
    """Print one line for each contender."""
    torch.set_num_threads(1)
    hvd.init()
    os.environ["HOROVOD_ELASTIC"] = "1"  # Otherwise a job of one rank would reduce nothing.
    dist.init_process_group("gloo", "tcp://127.0.0.1:0", rank=0, world_size=1)
    few, many = measure(FEW_LAYERS), measure(MANY_LAYERS)
    for name, fixed in few.items():
        each = (many[name] - fixed) / (2 * (MANY_LAYERS - FEW_LAYERS))
        print(f"{name}: {fixed:.0f} us with one layer, and {each:.1f} us for each further gradient")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
