"""Stage 1 shards the state. DistributedOptimizer's methods, put in front, reduce the gradients."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn import utils

from horovod.torch.compiling import eager
from horovod.torch.sharding.base import ShardedBase


class ShardedState(ShardedBase):
    """Every `.grad` holds the whole reduced gradient."""

    _wrapping: Any  # From DistributedMixin.

    @eager
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Scale the reduced gradients to a norm of at most `max_norm`, and return their norm."""
        self._wrapping.gradients.synchronize()
        return utils.clip_grad_norm_(self._shards.parameters(), max_norm, norm_type)

    @eager
    def clip_grad_value_(self, clip_value: float) -> None:
        """Limit each element of the reduced gradients to this magnitude."""
        self._wrapping.gradients.synchronize()
        utils.clip_grad_value_(self._shards.parameters(), clip_value)

    def _take_gradients(self) -> dict[Tensor, Tensor]:
        stretches = {}
        for parameter in self._shards.parameters():
            if (gradient := parameter.grad) is not None:
                flat = (gradient.to_dense() if gradient.is_sparse else gradient).reshape(-1)
                stretch = flat[self._shards.place.stretch_of(len(flat))]
                is_view = not gradient.is_sparse and gradient.is_contiguous()
                stretches[parameter] = stretch if is_view else stretch.clone()  # To free the rest.
        return stretches
