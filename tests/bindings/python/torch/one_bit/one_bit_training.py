"""Parameters and gradients for the 1-bit optimizers, which any rank can make for any other."""

import torch
from torch import nn

import horovod.torch as hvd

# Several blocks and a part; a block and one element; less than a block for each rank.
SHAPES = (3, 367), (513,), (5,), ()


def draw(seed, shapes=SHAPES):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def new_parameters():
    return [nn.Parameter(each) for each in draw(0)]


def gradients_at(step, rank):
    return draw(1 + 100 * step + rank)


def train(optimizer, steps):
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    for step in steps:
        for parameter, gradient in zip(parameters, gradients_at(step, hvd.rank())):
            parameter.grad = gradient.to(parameter.dtype)
        optimizer.step()
    return flatten(parameters)


def flatten(tensors):
    return torch.cat([each.detach().cpu().reshape(-1) for each in tensors])


def assert_same_on_all_ranks(tensors):
    own = flatten(tensors)
    for theirs in hvd.allgather(own[None]):
        assert torch.equal(theirs, own)


def assert_equal(actual, expected):
    """Compares state dicts, bit for bit."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_equal(actual[key], expected[key])
    elif isinstance(expected, torch.Tensor):
        assert torch.equal(actual, expected)
    else:
        assert actual == expected
