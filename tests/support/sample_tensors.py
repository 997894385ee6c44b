"""Inputs that any rank can compute for any other, so that expected values need no communication."""

import torch

import horovod.torch as hvd

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES = [*FLOATS, *INTEGERS, torch.bool]

# Each gives a 4-dimensional tensor other strides, and keeps its values.
LAYOUTS = {
    "contiguous": lambda tensor: tensor.clone(),
    "transposed": lambda tensor: tensor.transpose(0, 3).contiguous().transpose(0, 3),
    "channels_last": lambda tensor: tensor.contiguous(memory_format=torch.channels_last),
    "gaps": lambda tensor: torch.stack([tensor, -tensor], dim=-1)[..., 0],
    "offset": lambda tensor: torch.stack([-tensor, tensor])[1],
    "lazily_negated": lambda tensor: torch.complex(tensor, -tensor).conj().imag,
}


def sample(rank, shape, dtype=torch.float32):
    """Integers so small that their sums and products over three ranks are exact in every type."""
    generator = torch.Generator().manual_seed(rank)
    low, high = {torch.bool: (0, 2), torch.uint8: (0, 6)}.get(dtype, (-5, 6))
    return torch.randint(low, high, shape, generator=generator).to(dtype)


def samples(shape, dtype=torch.float32):
    """The samples of all ranks, along a new first dimension."""
    return torch.stack([sample(rank, shape, dtype) for rank in range(hvd.size())])


def assert_same(actual, expected):
    """Compares the values exactly, and also the shape and type."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def complex_sample(rank, shape, dtype=torch.complex64):
    return torch.complex(sample(rank, shape), sample(rank + 100, shape)).to(dtype)
