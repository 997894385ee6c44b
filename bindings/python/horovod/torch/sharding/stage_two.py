"""Stage 2 shards the gradients too."""

from __future__ import annotations

import contextlib
import math
import sys
import warnings
import weakref
from typing import Any, ContextManager

import torch
from torch import Tensor

from horovod.common.reduce_ops import Max, Sum
from horovod.torch.collectives.allreduce import allreduce_
from horovod.torch.compiling import eager
from horovod.torch.gradients.adasum import share_overflow
from horovod.torch.gradients.exchange import Reduction
from horovod.torch.gradients.guard import GradientGuard
from horovod.torch.live_optimizers import enlist
from horovod.torch.parameter_names import name_parameters
from horovod.torch.sharding.base import ShardedBase
from horovod.torch.sharding.scatter import GradientScatter
from horovod.torch.sharding.sums import GradientSums
from horovod.torch.unscaling import UnscalingAware


class ShardedGradients(UnscalingAware, ShardedBase):
    """Every `.grad` is None after backward. The optimizer holds this rank's part until `step`."""

    backward_passes_per_step: int  # It has no effect, since every pass is reduced.

    def _attach(self, reduction: Reduction, names: dict[Tensor, str], bucket_bytes: int) -> None:
        self.process_set = reduction.process_set
        self._given_names = names
        self._was_unscaled = False
        self._guard = GradientGuard(self._object_to_reader)
        self._sums = GradientSums(self._shards)
        on_sweep = weakref.WeakMethod(self._begin_sweep)
        self._scatter = GradientScatter(reduction, bucket_bytes, self._sums, on_sweep)
        self._cover()
        enlist(self)

    @eager
    def synchronize(self) -> None:
        """Wait until the gradients so far are reduced. All that needs them does this itself."""
        self._reduced()

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Change `backward_passes_per_step`."""
        self.backward_passes_per_step = passes

    def skip_synchronize(self) -> ContextManager[None]:
        """Have no effect, since no gradient is ever reduced twice."""
        return contextlib.nullcontext()

    @eager
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Drop the gradients. Every rank must drop the same backward passes."""
        self._end_step()
        self._scatter.discard()
        self._cover()
        super().zero_grad(*args, **kwargs)

    @eager
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Scale the reduced gradients to a norm of at most `max_norm`, and return their norm."""
        power = float(norm_type)
        if not power > 0:
            raise ValueError(f"norm_type must be above 0, but is {norm_type}")
        stretches = [each for each in self._reduced().values() if len(each)]
        # Widened, since the sum of powers may be beyond the gradients' range.
        norms = [_norm_of(each, power) for each in stretches]
        own = torch.tensor(
            [0.0, *(each.item() for each in norms)], dtype=torch.float64, device="cpu"
        )
        if power == math.inf:
            norm = allreduce_(own.max(), name="gradient norm", op=Max, process_set=self.process_set)
        else:
            total = own.pow(power).sum()
            norm = allreduce_(total, name="gradient norm", op=Sum, process_set=self.process_set)
            norm = norm.pow(1 / power)
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0).item()  # As in PyTorch.
        if factor != 1:
            for each in stretches:
                each.mul_(factor)
        return norm

    @eager
    def clip_grad_value_(self, clip_value: float) -> None:
        """Limit each element of the reduced gradients to this magnitude."""
        for each in self._reduced().values():
            each.clamp_(-clip_value, clip_value)

    def _cover(self) -> bool:
        own = name_parameters(self, self._given_names)
        # The given names are in the model's order, which the groups need not be.
        in_order = [each for each in {**self._given_names, **own} if each in own]
        return self._scatter.cover({each: own[each] for each in in_order if each.requires_grad})

    def _reduced(self) -> dict[Tensor, Tensor]:
        self._shards.check_place()
        self._scatter.finish()
        if self._cover():  # Parameters that were added or unfrozen still have their `.grad`.
            self._scatter.finish()
        stretches = self._sums.present
        trainable = (each for each in self._shards.parameters() if each.requires_grad)
        return {each: stretches[each] for each in trainable if each in stretches}

    def _take_gradients(self) -> dict[Tensor, Tensor]:
        # A step uses them up, since a model's zero_grad cannot reach them.
        gradients = self._reduced()
        self._sums.clear()
        self._end_step()
        return gradients

    def _groups_to_unscale(self) -> list[dict[str, Any]]:
        carriers = []
        for stretch in self._reduced().values():
            carriers.append(stretch.detach())
            carriers[-1].grad = stretch
        # A rank whose stretches are all empty must see an overflow too.
        carriers.append(torch.zeros(1, device="cpu") if not carriers else carriers[0].new_zeros(1))
        carriers[-1].grad = torch.zeros_like(carriers[-1])
        share_overflow(carriers, self.process_set)
        self._was_unscaled = True
        return [{"params": carriers}]

    def _begin_sweep(self) -> None:
        if self._was_unscaled:  # GradScaler has skipped the step that would have used them up.
            self._sums.clear()
            self._was_unscaled = False
        self._guard.raise_over(self._shards.parameters())

    def _end_step(self) -> None:
        self._guard.lower()
        self._was_unscaled = False

    def _object_to_reader(self) -> None:
        """These two would find no gradient, and do nothing without a word."""
        reader = sys._getframe(3)  # Above the guard's own two.
        if reader.f_globals.get("__name__") == "torch.nn.utils.clip_grad":
            raise RuntimeError(
                "At stage 2 no .grad is left to clip. Call optimizer.clip_grad_norm_(max_norm) "
                "or optimizer.clip_grad_value_(clip_value)"
            )
        if reader.f_code.co_name == "zero_grad" and not self._was_unscaled:
            warnings.warn(
                "At stage 2 only optimizer.zero_grad() can drop the gradients of a backward pass",
                stacklevel=5,
            )

    def _abandon_step(self) -> None:
        self._scatter.abandon()
        self._end_step()

    def _start_afresh(self) -> None:
        self._abandon_step()
        self._scatter.cover({})  # A new worker has not learnt the order of the gradients.
        self.zero_grad(set_to_none=True)


def _norm_of(stretch: Tensor, power: float) -> Tensor:
    wide = torch.promote_types(stretch.dtype, torch.float32)
    norm: Tensor = torch.linalg.vector_norm(stretch, power, dtype=wide)
    return norm
