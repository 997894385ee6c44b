"""Batch normalization with the statistics of all ranks' batches."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from horovod.common.exceptions import PermanentHorovodInternalError
from horovod.common.layout import rank, size
from horovod.common.life_cycle import count_shutdowns
from horovod.common.objects import allgather_object
from horovod.common.process_sets import global_process_set
from horovod.common.reduce_ops import Sum
from horovod.torch.collectives.allreduce import ReduceSpec
from horovod.torch.compiling import eager

_NAME = "sync_batch_norm"
_SUM = ReduceSpec(Sum, 1, 1, global_process_set)
_OUT_OF_STEP = (
    "The ranks are out of step in SyncBatchNorm. In training mode, all must run the same layers "
    "in the same order, forward and backward, and all with gradients or all without. To evaluate "
    "on some ranks only, call model.eval() there first."
)
# The stages of a layer. Higher derivatives get the numbers after _BACKWARD.
_FORWARD_WITHOUT_GRADIENTS, _FORWARD, _BACKWARD = range(3)


class _Tag(NamedTuple):
    """Identifies an allreduce, so that it is never matched with that of another layer or stage."""

    layer: int
    stage: int

    def sum(self, tensor: Tensor) -> Tensor:
        """Return the sum over all ranks, in the memory of `tensor`."""
        # Encode the tag as an empty tensor's shape. Shapes are compared on the host, without
        # waiting for a GPU.
        tag = tensor.new_empty((0, *self))
        try:
            _SUM.allreduce(_NAME, _NAME, (tensor, tag), in_place=True).run()
        except PermanentHorovodInternalError as error:
            raise PermanentHorovodInternalError(
                f"{_OUT_OF_STEP} The second tensor's shape is [0, layer, stage]: {error}"
            ) from None
        return tensor


class _Layers:
    """Numbers the layers in the order of their first use in training, which all ranks share.

    The order of construction may differ, since a rank may build extra models.
    """

    def __init__(self) -> None:
        self.built = 0
        self._shutdowns = self._last_number = 0
        self._numbers: weakref.WeakKeyDictionary[SyncBatchNorm, int] = weakref.WeakKeyDictionary()

    def number_of(self, layer: SyncBatchNorm) -> int:
        """Return the layer's number, or 0 if it has none. An elastic reset clears all numbers."""
        if self._shutdowns != count_shutdowns():
            self._shutdowns, self._last_number = count_shutdowns(), 0
            self._numbers.clear()
        return self._numbers.get(layer, 0)

    def add(self, layer: SyncBatchNorm) -> int:
        """Assign a number to a new layer. All ranks call this together."""
        built, serials = map(set, zip(*allgather_object((self.built, layer._serial), _NAME)))
        # If all ranks have built the same number of layers, the serial numbers must match too.
        if len(built) == 1 and len(serials) > 1:
            raise PermanentHorovodInternalError(f"{_OUT_OF_STEP} They ran different layers.")
        self._last_number += 1
        self._numbers[layer] = self._last_number
        return self._last_number


_layers = _Layers()


class _Statistics(NamedTuple):
    count_per_channel: Tensor  # Reading it would make the host wait for a GPU.
    mean: Tensor
    variance: Tensor  # Biased.


class SyncBatchNorm(_BatchNorm):
    """Like `torch.nn.BatchNorm1d`, `2d` or `3d`, with the statistics of all ranks' batches.

    The batches may differ in size, and may be empty. In training mode all ranks must run their
    layers in the same order, forward and backward, or all get an error. Evaluation needs no
    communication. The gradients of `weight` and `bias` are local, and the optimizer reduces them.

    Args:
        num_features: The size of the input's second dimension.
        eps: Added to the variance.
        momentum: The weight of a batch in the running statistics. None means a cumulative average.
        affine: Whether to learn a weight and a bias.
        track_running_stats: Whether to keep running statistics for evaluation.
    """

    _serial = 0  # The default for an unpickled layer without this attribute.

    def reset_parameters(self) -> None:
        """Initialize the weight, the bias and the running statistics."""
        super().reset_parameters()
        if not self._serial:  # This is the call from the constructor.
            _layers.built += 1
            self._serial = _layers.built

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
        if not self.training:
            return super().forward(input)
        return self._normalize_by_batch(input)

    @eager
    def _normalize_by_batch(self, input: Tensor) -> Tensor:
        if size() == 1:
            return super().forward(input)
        self._check_input_dim(input)
        number = _layers.number_of(self)
        stage = _FORWARD if torch.is_grad_enabled() else _FORWARD_WITHOUT_GRADIENTS
        statistics = _measure(input.detach(), _Tag(number, stage))
        tag = _Tag(number or _layers.add(self), _BACKWARD)
        # If this rank has two values per channel, the total need not be read from the GPU.
        at_least = 2 if input.numel() > input.shape[1] else int(statistics.count_per_channel)
        if at_least == 1:
            raise ValueError(
                "SyncBatchNorm expected more than 1 value per channel, over all ranks together"
            )
        if self.track_running_stats:
            self._track(statistics, is_empty=at_least == 0)
        output: Tensor = _Normalize.apply(input, self.weight, self.bias, statistics, self.eps, tag)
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


def _measure(input: Tensor, tag: _Tag) -> _Statistics:
    channels = input.shape[1]
    table = input.new_zeros((size(), 3, channels), dtype=torch.float64)
    own = table[rank()]
    if input.numel() > 0:
        own[0].fill_(input.numel() // channels)
        own[2], own[1] = torch.var_mean(_widen(input), _batch_dims(input), unbiased=False)
    counts, means, variances = tag.sum(table).unbind(1)
    count = counts[:, :1].sum()
    shares = counts / count.clamp(min=1)
    mean = (shares * means).sum(0)
    # Sum deviations from the mean. A sum of squares would lose a variance that is small beside the
    # mean.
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
        tag: _Tag,
    ) -> Tensor:
        inverse_deviation = (statistics.variance + eps).rsqrt()
        scale = inverse_deviation if weight is None else inverse_deviation * weight
        ctx.count = statistics.count_per_channel.clamp(min=1)
        ctx.eps, ctx.tag = eps, tag
        ctx.save_for_backward(input, weight, statistics.mean, inverse_deviation, scale)
        output = _center(input, statistics.mean)
        output *= _per_channel(scale, output)
        if bias is not None:
            output += _per_channel(bias, output)
        return output.to(input.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        input, weight, mean, inverse_deviation, scale = ctx.saved_tensors
        gradient, centered, dims = _widen(gradient), _center(input, mean), _batch_dims(input)
        own = [(gradient * centered).sum(dims), gradient.sum(dims)]
        # Both branches communicate even if this rank's input needs no gradient, since another
        # rank's may.
        if torch.is_grad_enabled():
            # For create_graph=True, the statistics are computed again as functions of the input.
            own += [centered.sum(dims), centered.square().sum(dims)]
            means = _Sum.apply(torch.stack(own).double(), ctx.tag) / ctx.count
            product, offset, shift, square = means.unbind()
            inverse_deviation = (square - shift.square() + ctx.eps).rsqrt()
            scale = inverse_deviation if weight is None else inverse_deviation * weight
            # The shift of the mean is zero, but its derivative is not.
            centered = centered - _per_channel(shift, centered)
            product, own[0] = product - shift * offset, own[0] - shift * own[1]
        else:
            product, offset = ctx.tag.sum(torch.stack(own).double()) / ctx.count
        slope = _per_channel(product * inverse_deviation.square(), gradient)
        of_input = gradient - _per_channel(offset, gradient) - centered * slope
        results = of_input * _per_channel(scale, gradient), own[0] * inverse_deviation, own[1]
        # Autograd casts each to the type of its tensor.
        needed = [each if flag else None for each, flag in zip(results, ctx.needs_input_grad)]
        return (*needed, None, None, None)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, tag: _Tag) -> Tensor:
        ctx.tag = tag._replace(stage=tag.stage + 1)
        return tag.sum(tensor.clone())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _Sum.apply(gradient, ctx.tag), None


def _center(input: Tensor, mean: Tensor) -> Tensor:
    wide = _widen(input)
    return wide - _per_channel(mean, wide)


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _batch_dims(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.dim())]


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like.dtype).reshape(-1, *[1] * (like.dim() - 2))
