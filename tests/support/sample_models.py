"""A model and data that any rank can make for any other, and training by plain PyTorch."""

import torch
from torch import nn, optim

import horovod.torch as hvd

OPTIMIZERS = {
    "SGD": lambda parameters: optim.SGD(parameters, lr=0.1),
    "momentum": lambda parameters: optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01),
    "AdamW": lambda parameters: optim.AdamW(parameters, lr=0.01),
}


def make_model(seed=0):
    """In float64, so that the order of a sum hardly shows."""
    torch.manual_seed(seed)
    layers = nn.Conv2d(2, 3, 3), nn.Tanh(), nn.Flatten(), nn.Linear(12, 2)
    return nn.Sequential(*layers).double()


def batch_of(step, rank):
    generator = torch.Generator().manual_seed(100 * step + rank)
    inputs = torch.randn(4, 2, 4, 4, generator=generator, dtype=torch.float64)
    return inputs, torch.randn(4, 2, generator=generator, dtype=torch.float64)


def loss_on(model, step, ranks):
    """The mean loss on the batches that these ranks have in this step, combined."""
    inputs, targets = zip(*(batch_of(step, rank) for rank in ranks))
    return nn.functional.mse_loss(model(torch.cat(inputs)), torch.cat(targets))


def own_loss(model, step):
    return loss_on(model, step, [hvd.rank()])


def combined_loss(model, step):
    return loss_on(model, step, range(hvd.size()))


def train(model, optimizer, loss_of, steps=range(5)):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()


def gradients_of(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-11)


def assert_same_weights(model, reference):
    assert_close(model.state_dict(), reference.state_dict())


def plain(make_optimizer=OPTIMIZERS["momentum"]):
    model = make_model()
    return model, make_optimizer(model.parameters())


def distributed(make_optimizer=OPTIMIZERS["momentum"], **options):
    model, optimizer = plain(make_optimizer)
    return model, hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options)


def sharded(make_optimizer=OPTIMIZERS["AdamW"], **options):
    """The buckets are so small that the model fills several."""
    model, optimizer = plain(make_optimizer)
    options = {"bucket_bytes": 64, **options}
    return model, hvd.ShardedOptimizer(optimizer, model.named_parameters(), **options)


def trained_in_one_process(loss_of=combined_loss, make_optimizer=OPTIMIZERS["momentum"]):
    model, optimizer = plain(make_optimizer)
    train(model, optimizer, loss_of)
    return model


def combined_gradients():
    model = make_model()
    combined_loss(model, 0).backward()
    return gradients_of(model)
