"""Stage 2 shards the gradients too."""

from __future__ import annotations

import contextlib
import math
import types
from typing import Any, Callable, ContextManager

import torch
from torch import Tensor

from horovod.common.reduce_ops import Max, Sum
from horovod.torch.collectives.allreduce import allreduce_
from horovod.torch.compiling import eager
from horovod.torch.gradients.transfer import Reduction
from horovod.torch.gradients.watcher import Overflows, share_overflow
from horovod.torch.sharding.absent_gradients import SETS_TO_NONE_BY_DEFAULT
from horovod.torch.sharding.base import ShardedBase
from horovod.torch.sharding.scatter import GradientScatter
from horovod.torch.sharding.sums import GradientSums


class ShardedGradients(ShardedBase):
    """Every `.grad` is None after backward. The optimizer holds this rank's part until `step`."""

    backward_passes_per_step: int  # It has no effect, since every pass is reduced.

    def _attach(self, reduction: Reduction, names: dict[Tensor, str], bucket_bytes: int) -> None:
        self.process_set = reduction.process_set
        sums = GradientSums(self._shards)
        self._scatter = GradientScatter(self, names, reduction, bucket_bytes, sums)
        self._scatter.attach()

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
    def zero_grad(self, set_to_none: bool = SETS_TO_NONE_BY_DEFAULT) -> None:
        """Drop the gradients. Every rank must drop the same backward passes."""
        super().zero_grad(set_to_none)
        self._scatter.discard(set_to_none)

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

    def _reduced(self) -> dict[Tensor, Tensor]:
        self._shards.check_place()
        self._scatter.finish()
        stretches = self._scatter.sums.present
        return {each: stretches[each] for each in self._shards.parameters() if each in stretches}

    def _take_gradients(self) -> dict[Tensor, Tensor]:
        gradients = self._reduced()
        self._scatter.note_step()
        return gradients

    def _horovod_unscale(self, look: Callable[[object], Overflows], zero: Tensor) -> Overflows:
        """GradScaler reads only `param_groups`, and there the `.grad` of each parameter."""
        carriers: list[Any] = []
        for stretch in self._reduced().values():
            carriers.append(stretch.detach())
            carriers[-1].grad = stretch
        overflows = look(types.SimpleNamespace(param_groups=[{"params": carriers}]))
        return share_overflow(overflows, zero, self._scatter.finish(any(overflows.values())))


def _norm_of(stretch: Tensor, power: float) -> Tensor:
    wide = torch.promote_types(stretch.dtype, torch.float32)
    norm: Tensor = torch.linalg.vector_norm(stretch, power, dtype=wide)
    return norm
