"""1-bit LAMB, after Li et al., 2021."""

from __future__ import annotations

import math
from typing import Any, Iterable

import torch
from torch import Tensor

from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.torch.one_bit import kernels
from horovod.torch.one_bit.checkpoint import Format
from horovod.torch.one_bit.optimizer import OneBitOptimizer, Update, on_host


class OneBitLamb(OneBitOptimizer):
    """Like `OneBitAdam`, with LAMB's learning rate for each tensor, for large batches.

    The warm-up is plain LAMB, which scales a tensor's step by its trust ratio: the norm of its
    weights divided by the norm of its update. Then the average trust ratio is frozen together with
    the variance. From then on it is multiplied by the ratio of the frozen variance to a fresh one,
    which is inferred from the compressed momentum.

    Args:
        params: Parameters or groups, the same on every rank.
        lr: The learning rate.
        betas: The decay rates of the momentum and of the variance.
        eps: Added to the root of the variance.
        weight_decay: This multiple of the weights is added to their update.
        warmup_steps: How many updates of a parameter are not compressed.
        trust_bounds: The minimum and maximum of the trust ratio.
        trust_beta: The decay rate of the trust ratio's moving average.
        ratio_bounds: The minimum and maximum of the ratio of the variances.
        ratio_change: The fraction by which that ratio may change in a step.
        process_set: The ranks that train together.
    """

    _format = Format(
        "OneBitLamb",
        warming_up={"step": int, "exp_avg": Tensor, "exp_avg_sq": Tensor, "trust": float},
        compressing={
            "step": int,
            "momentum": Tensor,
            "preconditioner": Tensor,
            "fresh_variance": Tensor,
            "trust": float,
            "ratio": float,
        },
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
        trust_bounds: tuple[float, float] = (0.01, 10.0),
        trust_beta: float = 0.9,
        ratio_bounds: tuple[float, float] = (0.5, 4.0),
        ratio_change: float = 0.1,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "warmup_steps": warmup_steps,
            "trust_bounds": trust_bounds,
            "trust_beta": trust_beta,
            "ratio_bounds": ratio_bounds,
            "ratio_change": ratio_change,
        }
        super().__init__(params, defaults, process_set)

    def _move_exactly(self, update: Update, weights: Tensor, direction: Tensor) -> None:
        group, state = update.group, update.state
        if group["weight_decay"]:
            direction.add_(weights * float(group["weight_decay"]))
        own, moved = kernels.sum_of_squares(weights), kernels.sum_of_squares(direction)
        trust = _clip(math.sqrt(own / moved) if own and moved else 1.0, *group["trust_bounds"])
        weights.sub_(direction.mul_(float(group["lr"]) * trust))
        # A moving average with bias correction.
        beta, average = float(group["trust_beta"]), state.get("trust", 0.0)
        weight = (1 - beta) / (1 - kernels.power(beta, state["step"]))
        state["trust"] = average + weight * (trust - average)

    def _end_warm_up(self, update: Update) -> None:
        # Like the momentum, the fresh variance is in units of the frozen variance.
        update.state.update(fresh_variance=torch.ones_like(update.state["momentum"]), ratio=1.0)

    def _move_by_packets(self, update: Update, weights: Tensor, packets: Tensor) -> None:
        group, state = update.group, update.state
        fresh = on_host(state, "fresh_variance")
        least = kernels.track_variance(packets, state["momentum"], fresh, update.betas)
        change, ratio = float(group["ratio_change"]), 1 / least if least else math.inf
        ratio = _clip(ratio, (1 - change) * state["ratio"], (1 + change) * state["ratio"])
        state["ratio"] = _clip(ratio, *group["ratio_bounds"])
        rate = float(group["lr"]) * state["trust"] * state["ratio"]
        retention = 1 - rate * float(group["weight_decay"])
        step_size = rate / update.bias_correction
        kernels.descend(packets, state["momentum"], weights, retention, step_size)


def _clip(value: float, least: float, greatest: float) -> float:
    return float(min(max(value, least), greatest))
