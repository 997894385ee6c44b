"""Trains with every kind of state. As a program, it is a worker that ends at the step STOP."""

import copy
import os
import signal
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import horovod.torch as hvd
from horovod.torch.elastic.state import StateHandler, get_handler_registry, set_handler_registry

SAMPLES, BATCH, EPOCHS = 48, 12, 3
STEPS = EPOCHS * SAMPLES // BATCH
AVERAGE_FROM = 3


class Tally:
    def __init__(self):
        self.counts = torch.zeros(SAMPLES)


class TallyHandler(StateHandler):
    """It updates its snapshot in place."""

    def __init__(self, value):
        super().__init__(value)
        self.kept = torch.zeros(SAMPLES)

    def save(self):
        self.kept.copy_(self.value.counts)

    def restore(self):
        self.value.counts.copy_(self.kept)

    def sync(self):
        hvd.broadcast_(self.value.counts, 0)


def make_data():
    generator = torch.Generator().manual_seed(1)
    inputs, targets = (torch.randn(SAMPLES, n, generator=generator).double() for n in (5, 2))
    return TensorDataset(torch.arange(SAMPLES), inputs, targets)


def make_training(width=7):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, width), nn.Tanh(), nn.Linear(width, 2)).double()
    return model, torch.optim.AdamW(model.to(os.environ.get("DEVICE", "cpu")).parameters(), 0.05)


def take_step(holder, inputs, targets):
    """From the step AVERAGE_FROM on, `holder` gains a scheduler and an average of the weights."""
    device = holder.model[0].weight.device
    holder.optimizer.zero_grad()
    nn.functional.mse_loss(holder.model(inputs.to(device)), targets.to(device)).backward()
    holder.optimizer.step()
    holder.step += 1
    if holder.step == AVERAGE_FROM:
        holder.average = copy.deepcopy(holder.model).requires_grad_(False)
        holder.scheduler = torch.optim.lr_scheduler.ExponentialLR(holder.optimizer, 0.8)
    elif holder.step > AVERAGE_FROM:
        holder.scheduler.step()
        for mean, weight in zip(holder.average.parameters(), holder.model.parameters()):
            mean.lerp_(weight.detach(), 0.3)


def weights_of(holder):
    both = *holder.model.parameters(), *holder.average.parameters()
    return torch.cat([each.detach().flatten() for each in both]).tolist()


def in_one_process():
    """Plain PyTorch, on the order of samples that the manual gives."""
    import random
    import types

    model, optimizer = make_training()
    holder, data = types.SimpleNamespace(model=model, optimizer=optimizer, step=0), make_data()
    for epoch in range(EPOCHS):
        order = list(range(SAMPLES))
        random.Random(epoch).shuffle(order)
        for start in range(0, SAMPLES, BATCH):
            take_step(holder, *data[order[start : start + BATCH]][1:])
    return weights_of(holder)


@hvd.elastic.run
def train(state, data):
    rows, workers = BATCH // hvd.size(), int(os.environ.get("LOADERS", "0"))
    if hvd.rank() == 0:
        print(f"told {state.step}", flush=True)
    while state.sampler.epoch < EPOCHS:
        for indices, *batch in DataLoader(data, rows, sampler=state.sampler, num_workers=workers):
            take_step(state, *batch)
            state.tally.counts[hvd.allgather(indices)] += 1
            state.sampler.record_batch(0, rows)
            if str(state.step - 1) in os.environ.get("STOP", "").split():
                stop()
            state.commit()
        state.sampler.set_epoch(state.sampler.epoch + 1)
        state.commit()


def stop():
    """The step is done, but not committed. Rank 0 goes on into the commit."""
    if hvd.rank() == hvd.size() - 1:
        print("stopping", flush=True)
        if "WAITS" not in os.environ:
            os.kill(int(os.environ["HOROVOD_RESUME_OWNER"].split()[1]), signal.SIGTERM)
        time.sleep(1000)


def main():
    hvd.init()
    set_handler_registry([(Tally, TallyHandler), *get_handler_registry()])
    data = make_data()
    model, optimizer = make_training(int(os.environ.get("WIDTH", "7")))
    wrap = hvd.ShardedOptimizer if "SHARDED" in os.environ else hvd.DistributedOptimizer
    optimizer = wrap(optimizer, model.named_parameters())
    sampler = hvd.elastic.ElasticSampler(data, seed=int(os.environ.get("SEED", "0")))
    values = {"sampler": sampler, "tally": Tally(), "step": 0, "log": sys.stderr}
    state = hvd.elastic.TorchState(model, optimizer, **values)
    train(state, data)
    assert state.log is sys.stderr
    assert state.tally.counts.tolist() == [EPOCHS] * SAMPLES
    if hvd.rank() == 0:
        print(f"told {weights_of(state)}")


if __name__ == "__main__":
    main()
