"""Trains until told to finish, and notes each step's end. faults.py starts it on the hosts."""

from __future__ import annotations

import os

import torch
from fault_injection.journal import FINISH, note
from torch import nn

import horovod.torch as hvd

WIDTH = 1024
LAYERS = 4


@hvd.elastic.run
def train(state: hvd.elastic.TorchState) -> None:
    note("training", rank=hvd.rank())
    while not hvd.broadcast_object(os.path.exists(FINISH)):
        state.optimizer.zero_grad()
        state.model(torch.randn(32, WIDTH)).square().mean().backward()
        state.optimizer.step()
        state.commit()
        note("stepped", size=hvd.size())


def main() -> None:
    note("started")
    torch.set_num_threads(1)  # Each host would use all of this machine's cores.
    hvd.init()
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    adam = torch.optim.Adam(model.parameters())
    optimizer = hvd.DistributedOptimizer(adam, named_parameters=model.named_parameters())
    train(hvd.elastic.TorchState(model, optimizer))


if __name__ == "__main__":
    main()
