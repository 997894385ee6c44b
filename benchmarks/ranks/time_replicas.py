"""Prints what the replica check costs, as a share of a training step. Run it with horovodrun."""

from __future__ import annotations

import os
from time import thread_time  # Unlike the wall clock, it leaves out waits for a slower rank.

import torch
from torch import nn

import horovod.torch as hvd
from horovod.torch.replicas import ReplicaCheck

_WARM_UP = 3  # Steps, which hold the first comparison.
_PERIOD = 160


def measure(layers: int, width: int, periods: int) -> None:
    """Train a stack of square layers, and time a check of our own beside the optimizer."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    names: dict[torch.Tensor, str] = {weight: name for name, weight in model.named_parameters()}
    os.environ["HOROVOD_REPLICA_CHECK"] = "warn"
    check = ReplicaCheck(hvd.global_process_set)
    os.environ["HOROVOD_REPLICA_CHECK"] = "off"
    plain = torch.optim.SGD(model.parameters(), 1e-4)
    optimizer = hvd.DistributedOptimizer(plain, model.named_parameters())
    batch, steps = torch.randn(8, width), periods * _PERIOD
    training = checking = 0.0
    for step in range(_WARM_UP + steps):
        start = thread_time()
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        trained, clock_read = thread_time(), thread_time()
        check.compare(step, name="timed")
        check.measure(step, names, optimizer.param_groups)
        checked = thread_time()
        if step >= _WARM_UP:
            training += trained - start
            checking += (checked - clock_read) - (clock_read - trained)
    if hvd.rank() == 0:
        print(
            f"{layers} x Linear({width}, {width}): step {training / steps * 1e6:.0f} us, "
            f"check {checking / steps * 1e6:.1f} us, {checking / training:.2%}"
        )


if __name__ == "__main__":
    hvd.init()
    torch.set_num_threads(1)
    for case in (1, 4, 30), (2, 512, 8), (100, 32, 3), (4, 2048, 1):
        measure(*case)
