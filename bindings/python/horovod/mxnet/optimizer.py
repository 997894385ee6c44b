"""An optimizer that combines each gradient with those of the other ranks."""

from __future__ import annotations

from typing import Any

import mxnet as mx

from horovod.common.process_sets import ProcessSet, global_process_set, place_in
from horovod.common.reduce_ops import Sum
from horovod.mxnet.gradients import Exchange, check_options

# The rest is the wrapped optimizer's, though the base class has some of it too.
_OWN_NAMES = ("_optimizer", "_exchange", "_share", "_reduce", "update", "update_multi_precision")


class DistributedOptimizer(mx.optimizer.Optimizer):  # type: ignore[misc]
    """Wraps an optimizer so that it steps by the average of all ranks' gradients.

    Gradients are overwritten with their sums, and `rescale_grad` is divided by the number of ranks
    here. All other attributes are read from the wrapped optimizer, and set on it.

    Args:
        optimizer: The one that computes the updates.
        gradient_predivide_factor: Divides gradients before the sum, and multiplies `rescale_grad`.
        num_groups: Into how many operations the gradients of one update are cut. 0: one for each.
        process_set: The ranks that train together.
    """

    def __init__(
        self,
        optimizer: Any,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        if isinstance(optimizer, DistributedOptimizer):
            raise ValueError("This optimizer is distributed already")
        if not isinstance(optimizer, mx.optimizer.Optimizer):
            raise TypeError(f"Expected an Optimizer of MXNet, not {type(optimizer).__name__}")
        check_options(gradient_predivide_factor, num_groups)
        self._optimizer = optimizer
        self._exchange = Exchange(Sum, 1 / gradient_predivide_factor, 1, num_groups, process_set)
        _, members = place_in(process_set)
        self._share = gradient_predivide_factor / members if self._exchange.has_peers else 1
        optimizer.rescale_grad *= self._share

    def update(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        """Sum the gradient, or each of a list, over the ranks, and then update."""
        self._reduce(index, grad)
        self._optimizer.update(index, weight, grad, state)

    def update_multi_precision(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        """Do as `update`, with the wrapped optimizer's method of this name."""
        self._reduce(index, grad)
        self._optimizer.update_multi_precision(index, weight, grad, state)

    def _reduce(self, index: Any, grad: Any) -> None:
        is_list = isinstance(index, (list, tuple))
        self._exchange.reduce(dict(zip(index, grad)) if is_list else {index: grad})

    def __getattribute__(self, name: str) -> Any:
        if name in _OWN_NAMES or name.startswith("__"):
            return super().__getattribute__(name)
        return getattr(self._optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OWN_NAMES:
            super().__setattr__(name, value)
        else:
            setattr(self._optimizer, name, value)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)


def unwrap(distributed: DistributedOptimizer) -> Any:
    """Return the wrapped optimizer, with the scale that it had before."""
    distributed._optimizer.rescale_grad /= distributed._share
    distributed._share = 1
    return distributed._optimizer
