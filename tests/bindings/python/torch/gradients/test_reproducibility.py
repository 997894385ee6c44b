"""Timing decides which gradients are fused, and must not show in the result."""

import random
import time

import pytest
import torch
from sample_tensors import assert_same
from torch import nn, optim

import horovod.torch as hvd


def train(longest_delay, options):
    delays = random.Random()  # Different on each rank and in each run.
    torch.manual_seed(0)
    # Gradients from a few bytes to a megabyte, which take different ways through a backend.
    widths = 8, 3, 500, 523, 17, 64, 1
    layers = [nn.Sequential(nn.Linear(*pair), nn.Tanh()) for pair in zip(widths, widths[1:])]
    model = nn.Sequential(nn.Embedding(20, 8, sparse=True), hvd.SyncBatchNorm(8), *layers)
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options)
    for parameter in model.parameters():
        parameter.register_hook(lambda _: time.sleep(delays.uniform(0, longest_delay)))

    torch.manual_seed(1 + hvd.rank())
    for _ in range(4):
        optimizer.zero_grad()
        (model(torch.randint(20, (16,))) - torch.randn(16, 1)).square().mean().backward()
        optimizer.step()
    return model.state_dict()


def assert_reproducible(options):
    first = train(0, options)
    for longest_delay in (0.0005, 0.004):
        assert_same(train(longest_delay, options), first)
    assert_same(first, hvd.broadcast_object(first))


@pytest.mark.usefixtures("on_every_rank")
@pytest.mark.parametrize(
    "options", [{}, {"groups": 3, "compression": hvd.Compression.bf16}], ids=["plain", "bf16"]
)
def test_runs_with_random_delays_give_the_same_bits(options):
    assert_reproducible(options)


@pytest.mark.usefixtures("on_two_hosts")
@pytest.mark.parametrize("op", [hvd.Average, hvd.Adasum], ids=["Average", "Adasum"])
def test_so_do_runs_on_two_hosts(op):
    assert_reproducible({"op": op})
