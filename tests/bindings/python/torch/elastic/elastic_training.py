"""A worker that trains through deaths and changes of size, and what one process makes of it."""

import functools
import os
import signal
import sys

import torch
from elastic_job import is_first_time, resize
from torch import nn

import horovod.torch as hvd

STEPS, PASSES = 10, 2
WRAPPERS = {
    "distributed": hvd.DistributedOptimizer,
    "stage 1": hvd.ShardedOptimizer,
    "stage 2": functools.partial(hvd.ShardedOptimizer, stage=2, bucket_bytes=16),
    "no copies": functools.partial(hvd.ShardedOptimizer, elastic_copies=0),
}


def make_training(norm, wrap=lambda optimizer: optimizer, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 4), norm(4), nn.Tanh(), nn.Linear(4, 1)).double()
    optimizer = wrap(torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def loss_on(model, step, part, ranks):
    generators = [torch.Generator().manual_seed(100 * step + 10 * part + rank) for rank in ranks]
    inputs = torch.cat([torch.randn(4, 3, generator=each).double() for each in generators])
    return (model(inputs) - inputs.prod(1, keepdim=True)).square().mean()


def train_in_one_process(sizes):
    model, optimizer, scheduler = make_training(nn.BatchNorm1d)
    for step, size in enumerate(sizes):
        for part in range(PASSES):
            loss_on(model, step, part, range(size)).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return model


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


@hvd.elastic.run
def train(state):
    while (step := len(state.sizes)) < STEPS:
        if step == 4:
            resize(state, 3, "localhost:2,127.0.0.1:1")
        if step == 6:
            resize(state, 1, "127.0.0.1:1")
        hvd.allreduce_async(torch.ones(1), name=f"never matched {step} {hvd.rank()}")
        for part in range(PASSES):
            if (step, part, hvd.rank()) == (2, 1, 0) and is_first_time("death"):
                state.model[0].weight.register_hook(die)  # Later layers are being reduced.
            loss_on(state.model, step, part, [hvd.rank()]).backward()
        state.optimizer.step()
        state.scheduler.step()
        state.optimizer.zero_grad()  # Last, so that it hides no gradient of a failed step.
        state.sizes.append(int(hvd.allreduce(torch.ones(()), op=hvd.Sum)))
        state.commit()


def main():
    hvd.init()
    wrapper = WRAPPERS[sys.argv[2]]
    model, optimizer, scheduler = make_training(
        hvd.SyncBatchNorm,
        lambda plain: wrapper(plain, backward_passes_per_step=PASSES, groups=3),
        seed=hvd.rank(),
    )
    state = hvd.elastic.TorchState(model, optimizer, scheduler=scheduler, sizes=[])
    train(state)
    torch.save((state.sizes, model.state_dict()), sys.argv[1])


if __name__ == "__main__":
    main()
