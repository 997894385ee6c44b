"""Lets the ranks agree on which gradients exist, and which of them are sparse.

A rank that has not used a parameter cannot know whether the others' gradient is sparse. So in each
round every rank gives one byte for each parameter, and the greatest wins. Nothing is remembered
from earlier rounds, which a rank may have missed in `join`.
"""

from __future__ import annotations

import torch
from torch import Tensor

from horovod.torch.buffers import new_sparse

FROZEN = 0
UNUSED = 1
# In between: UNUSED plus the number of sparse dimensions.
DENSE = 255

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def gradient_of(parameter: Tensor) -> Tensor | None:
    """Return `.grad`, unless it is sparse and empty: zeroing may have changed its dimensions."""
    gradient = parameter.grad
    return None if gradient is None or (gradient.is_sparse and gradient._nnz() == 0) else gradient


def layout_of(parameter: Tensor, is_due: bool) -> int:
    """Return this rank's byte for a parameter."""
    if not is_due:
        return FROZEN
    gradient = gradient_of(parameter)
    if gradient is None:
        return UNUSED
    return UNUSED + gradient.sparse_dim() if gradient.is_sparse else DENSE


def sparse_dims_in(layout: int) -> int:
    """Return the number of sparse dimensions, which is 0 unless the gradient is sparse."""
    return layout - UNUSED if UNUSED < layout < DENSE else 0


def may_be_channels_last(gradient: Tensor) -> bool:
    """Return whether a dense gradient could have that memory format, here or on another rank."""
    return gradient.dim() in _CHANNELS_LAST


def in_memory_order(gradient: Tensor) -> Tensor:
    """Return a row-major view of a `channels_last` gradient, and any other as it is.

    The library then reduces it with no copy. The view has one more dimension, so it cannot match
    the gradient of a rank whose model has another memory format.
    """
    layout = _CHANNELS_LAST.get(gradient.dim())
    if (
        layout is None
        or gradient.is_contiguous()
        or not gradient.is_contiguous(memory_format=layout)
    ):
        return gradient
    return gradient.detach().movedim(1, -1).unsqueeze(0)


def zero_gradient(parameter: Tensor, sparse_dims: int = 0) -> Tensor:
    """Return a gradient of zeros, which is dense if it has no sparse dimensions."""
    if not sparse_dims:
        return torch.zeros_like(parameter)
    indices = torch.empty((sparse_dims, 0), dtype=torch.int64, device=parameter.device)
    values = parameter.new_empty((0, *parameter.shape[sparse_dims:]))
    return new_sparse(indices, values, parameter.shape)
