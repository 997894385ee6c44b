"""Batch normalization with the statistics of all ranks' batches."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.modules.batchnorm import _BatchNorm

from horovod.common.layout import size
from horovod.common.reduce_ops import Sum
from horovod.torch.collectives.allgather import allgather
from horovod.torch.collectives.allreduce import allreduce_
from horovod.torch.compiling import eager

_NAME = "sync_batch_norm"


class _Statistics(NamedTuple):
    count_per_channel: Tensor  # Reading it would make the host wait for a GPU.
    mean: Tensor
    variance: Tensor  # Biased.


class SyncBatchNorm(_BatchNorm):
    """Like `torch.nn.BatchNorm1d`, `2d` or `3d`, over the batches of all ranks together.

    The batches may differ in size, and be empty. In training, all ranks run their layers in the
    same order, forward and backward. The gradients of `weight` and `bias` are this rank's own, for
    the optimizer to reduce.

    Args:
        num_features: The size of the input's second dimension.
        eps: Added to the variance.
        momentum: The weight of a batch in the running statistics. None weighs all the same.
        affine: Whether to learn a weight and a bias.
        track_running_stats: Whether to keep statistics for evaluation.
    """

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"SyncBatchNorm expected at least 2D input, but got {input.dim()}D")
        if input.shape[1] != self.num_features:
            raise ValueError(
                f"SyncBatchNorm has {self.num_features} features, "
                f"but the input of shape {list(input.shape)} has {input.shape[1]}"
            )

    def forward(self, input: Tensor) -> Tensor:
        """Return the normalized input, in its own type."""
        if not self.training and self.running_mean is not None:
            return super().forward(input)
        return self._normalize_by_batch(input)

    @eager
    def _normalize_by_batch(self, input: Tensor) -> Tensor:
        if size() == 1:
            return super().forward(input)
        self._check_input_dim(input)
        statistics = _measure(input.detach())
        # With two values of its own, this rank knows enough about the total.
        at_least = 2 if input.numel() > input.shape[1] else int(statistics.count_per_channel)
        if at_least == 1:
            raise ValueError(
                "SyncBatchNorm expected more than 1 value per channel, over all ranks together"
            )
        if self.training and self.track_running_stats:
            self._track(statistics, is_empty=at_least == 0)
        output: Tensor = _Normalize.apply(input, self.weight, self.bias, statistics, self.eps)
        return output

    def _track(self, statistics: _Statistics, is_empty: bool) -> None:
        if self.running_mean is None or self.running_var is None:
            return
        batches = (
            1 if self.num_batches_tracked is None else self.num_batches_tracked.add_(1).double()
        )
        count, mean, variance = statistics
        if is_empty:
            return
        share = 1 / batches if self.momentum is None else self.momentum
        unbiased = variance * (count / (count - 1))
        for running, new in ((self.running_mean, mean), (self.running_var, unbiased)):
            running.copy_((1 - share) * running.double() + share * new)


def _measure(input: Tensor) -> _Statistics:
    channels = input.shape[1]
    own = input.new_zeros((1, 3, channels), dtype=torch.float64)
    if input.numel() > 0:
        own[0, 0].fill_(input.numel() // channels)
        own[0, 2], own[0, 1] = torch.var_mean(_widen(input), _batch_dims(input), unbiased=False)
    counts, means, variances = allgather(own, _NAME).unbind(1)
    count = counts[:, :1].sum()
    shares = counts / count.clamp(min=1)
    mean = (shares * means).sum(0)
    # From deviations, since a sum of squares loses a variance that is small beside the mean.
    return _Statistics(count, mean, (shares * (variances + (means - mean) ** 2)).sum(0))


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        statistics: _Statistics,
        eps: float,
    ) -> Tensor:
        inverse_deviation = (statistics.variance + eps).rsqrt()
        scale = inverse_deviation if weight is None else inverse_deviation * weight
        ctx.count = statistics.count_per_channel.clamp(min=1)
        ctx.save_for_backward(input, statistics.mean, inverse_deviation, scale)
        output = _center(input, statistics.mean)
        output *= _per_channel(scale, output)
        if bias is not None:
            output += _per_channel(bias, output)
        return output.to(input.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        input, mean, inverse_deviation, scale = ctx.saved_tensors
        gradient, normalized = _widen(gradient), _center(input, mean)
        normalized *= _per_channel(inverse_deviation, normalized)
        dims = _batch_dims(input)
        of_weight, of_bias = (gradient * normalized).sum(dims), gradient.sum(dims)
        # Even if this rank's input needs no gradient: another's may.
        sums = allreduce_(torch.stack([of_weight, of_bias]).double(), name=_NAME, op=Sum)
        slope, offset = (_per_channel(each / ctx.count, gradient) for each in sums)
        of_input = (gradient - offset - normalized * slope) * _per_channel(scale, gradient)
        # Autograd casts each to the type of its tensor.
        results = zip((of_input, of_weight, of_bias), ctx.needs_input_grad)
        return (*(each if is_needed else None for each, is_needed in results), None, None)


def _center(input: Tensor, mean: Tensor) -> Tensor:
    wide = _widen(input)
    return wide - _per_channel(mean, wide)


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _batch_dims(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.dim())]


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like.dtype).reshape(-1, *[1] * (like.dim() - 2))
