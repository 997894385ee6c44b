"""Wraps the native kernels, which work on flat float32 CPU tensors. See kernels.h for each.

The weights depend only on these kernels, and on single additions and multiplications. PyTorch's
compound operations, square roots and sums would round differently on different processors.
"""

from __future__ import annotations

from typing import Tuple

import torch
from torch import Tensor

from horovod import _native

BLOCK = 512
PACKET_BYTES = BLOCK // 8 + 4

Betas = Tuple[float, float]


def blocks_in(count: int) -> int:
    """Return how many packets are needed for `count` elements."""
    return -(-count // BLOCK)


def new_floats(count: int) -> Tensor:
    """Return zeros that the kernels can work on."""
    return torch.zeros(count, dtype=torch.float32, device="cpu")


def new_packets(blocks: int) -> Tensor:
    """Return an uninitialized tensor with a row for each packet."""
    return torch.empty((blocks, PACKET_BYTES), dtype=torch.uint8, device="cpu")


def as_floats(tensor: Tensor) -> Tensor:
    """Return the values as the kernels need them: a view if possible, and else a copy."""
    values = tensor.detach().cpu()
    values = values if values.layout is torch.strided else values.to_dense()
    return values.float().resolve_neg().contiguous().view(-1)


def power(base: float, exponent: int) -> float:
    """Return `base ** exponent`. With `**`, the last bit would depend on the C library."""
    result = 1.0
    for bit in bin(exponent)[2:]:
        result *= result * (base if bit == "1" else 1)
    return result


def update_moments(
    gradient: Tensor, mean: Tensor, variance: Tensor, betas: Betas, step: int, eps: float
) -> Tensor:
    """Update Adam's moments, and return the preconditioner that they give at this step."""
    preconditioner = torch.empty_like(variance)
    addresses = _floats(gradient, mean, variance, preconditioner)
    _native.one_bit_update_moments(len(mean), *addresses, *betas, 1 - power(betas[1], step), eps)
    return preconditioner


def pack(
    gradient: Tensor,
    preconditioner: Tensor,
    momentum: Tensor,
    error: Tensor,
    packets: Tensor,
    beta1: float,
    bound: float,
) -> None:
    """Compress this rank's next momentum into `packets`, with error feedback."""
    addresses = _floats(gradient, preconditioner, momentum, error)
    _native.one_bit_pack(len(error), *addresses, _packets(packets, error), beta1, bound)


def combine(received: Tensor, error: Tensor, packets: Tensor) -> None:
    """Compress the mean over the first dimension of `received`, with error feedback."""
    senders = _packets(received[0], error), len(received), received.stride(0) // PACKET_BYTES
    _native.one_bit_combine(len(error), *senders, *_floats(error), _packets(packets, error))


def track_variance(packets: Tensor, momentum: Tensor, variance: Tensor, betas: Betas) -> float:
    """Update `variance` by the gradient that the packets imply, and return its least element."""
    addresses = _packets(packets, momentum), *_floats(momentum, variance)
    return _native.one_bit_track_variance(len(momentum), *addresses, *betas)


def descend(
    packets: Tensor, momentum: Tensor, weights: Tensor, retention: float, step_size: float
) -> None:
    """Unpack the momentum, and move the weights against it."""
    addresses = _packets(packets, momentum), *_floats(momentum, weights)
    _native.one_bit_descend(len(momentum), *addresses, retention, step_size)


def sum_of_squares(values: Tensor) -> float:
    """Return the sum of squares, accumulated in float64."""
    return _native.one_bit_sum_of_squares(len(values), *_floats(values))


def _floats(*tensors: Tensor) -> list[int]:
    return [_address(each, torch.float32, (len(tensors[0]),)) for each in tensors]


def _packets(packets: Tensor, values: Tensor) -> int:
    return _address(packets, torch.uint8, (blocks_in(len(values)), PACKET_BYTES))


def _address(tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> int:
    if tensor.is_cpu and (tensor.dtype, tensor.shape) == (dtype, shape) and tensor.is_contiguous():
        return tensor.data_ptr()
    raise ValueError(
        f"A 1-bit optimizer needs contiguous {dtype} of shape {list(shape)} on the CPU, but found "
        f"{tensor.dtype} of shape {list(tensor.shape)} on {tensor.device}. Neither its state nor "
        "the size of a parameter may be changed"
    )
