"""A rank that measures how much of backward and communication run side by side.

Usage: time_overlap.py <samples> <case>
"""

from __future__ import annotations

import copy
import sys
import time
from typing import Callable

import torch
from python_ranks import report
from torch import Tensor, nn

import horovod.torch as hvd

LAYERS = 32
WIDTH = 512  # So each layer's gradient has 1 MiB.


def time_on_slowest(action: Callable[[], object]) -> float:
    hvd.barrier()
    start = time.perf_counter()
    action()
    return float(max(hvd.allgather_object(time.perf_counter() - start)))


def main() -> None:
    samples, case = sys.argv[1:]
    torch.set_num_threads(1)
    hvd.init()
    torch.manual_seed(0)
    alone = nn.Sequential(*[nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)])
    for weight in alone.parameters():
        nn.init.orthogonal_(weight)  # Or the values would shrink to where arithmetic is slow.
    model = copy.deepcopy(alone)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.1))
    torch.manual_seed(1 + hvd.rank())

    def gradients(of: nn.Module) -> list[Tensor]:
        return [weight.grad for weight in of.parameters() if weight.grad is not None]

    def take_sample(batch: int) -> tuple[float, float, float]:
        inputs = torch.randn(batch, WIDTH)
        alone.zero_grad()
        optimizer.zero_grad()
        backward = time_on_slowest(alone(inputs).square().mean().backward)
        transfer = time_on_slowest(lambda: hvd.grouped_allreduce_(gradients(alone)))
        loss = model(inputs).square().mean()
        both = time_on_slowest(lambda: (loss.backward(), optimizer.synchronize()))
        if not all(map(torch.equal, gradients(model), gradients(alone))):
            sys.exit("the gradients differ from those that were reduced after backward")
        return backward, transfer, both

    batch = 128
    for _ in range(4):  # Until backward is about as long as the transfer.
        backward, transfer, _ = take_sample(batch)
        batch = max(1, round(batch * transfer / backward))
    taken = [take_sample(batch) for _ in range(int(samples))]
    report(hvd.rank(), case, [(one + other - both) / min(one, other) for one, other, both in taken])
    for name, seconds in zip(("backward", "transfer", "both"), zip(*taken)):
        report(hvd.rank(), f"{case}-seconds/{name}", seconds)


if __name__ == "__main__":
    main()
