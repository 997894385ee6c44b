"""1-bit Adam, after Tang et al., 2021."""

from __future__ import annotations

from typing import Any, Iterable

from torch import Tensor

from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.torch.one_bit import kernels
from horovod.torch.one_bit.checkpoint import Format
from horovod.torch.one_bit.optimizer import OneBitOptimizer, Update


class OneBitAdam(OneBitOptimizer):
    """Replaces `DistributedOptimizer(Adam(...))`, and sends 30 times less after a warm-up.

    The warm-up is plain Adam. Then the variance is frozen, and the ranks exchange only the signs of
    their momentum. The compression error is added to the next step.

    Args:
        params: Parameters or groups, the same on every rank.
        lr: The learning rate.
        betas: The decay rates of the momentum and of the variance.
        eps: Added to the root of the variance. It must be above 0.
        weight_decay: As for `torch.optim.Adam`.
        warmup_steps: How many updates of a parameter are not compressed.
        decoupled_weight_decay: Decay the weights as AdamW does.
        process_set: The ranks that train together.
    """

    _format = Format(
        "OneBitAdam",
        warming_up={"step": int, "exp_avg": Tensor, "exp_avg_sq": Tensor},
        compressing={"step": int, "momentum": Tensor, "preconditioner": Tensor},
    )

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        warmup_steps: int,
        decoupled_weight_decay: bool = False,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "warmup_steps": warmup_steps,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults, process_set)

    def _decay_in_gradient(self, group: dict[str, Any]) -> float:
        return 0.0 if group["decoupled_weight_decay"] else float(group["weight_decay"])

    def _move_exactly(self, update: Update, weights: Tensor, direction: Tensor) -> None:
        weights.mul_(_retention(update.group)).sub_(direction.mul_(float(update.group["lr"])))

    def _move_by_packets(self, update: Update, weights: Tensor, packets: Tensor) -> None:
        step_size = float(update.group["lr"]) / update.bias_correction
        momentum = update.state["momentum"]
        kernels.descend(packets, momentum, weights, _retention(update.group), step_size)


def _retention(group: dict[str, Any]) -> float:
    decay = float(group["weight_decay"]) if group["decoupled_weight_decay"] else 0.0
    return 1 - float(group["lr"]) * decay
