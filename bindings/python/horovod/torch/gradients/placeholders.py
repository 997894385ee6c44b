"""Gradients of zeros that Horovod's interface promises where one process would have None.

Until something is written to one, it counts as absent, so that its parameter is not decayed.
"""

from __future__ import annotations

import weakref

from torch import Tensor
from torch.optim import Optimizer

from horovod.torch.gradients.slot import DENSE, EMPTY, are_all_zero, zero_gradient

_untouched: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def add_placeholder(parameter: Tensor, is_sparse: bool) -> None:
    """Give a trainable parameter one, unless it has a gradient."""
    if not parameter.requires_grad or parameter.grad is not None:
        return
    parameter.grad = gradient = zero_gradient(parameter, EMPTY if is_sparse else DENSE)
    key, weak_gradient = id(gradient), weakref.ref(gradient)
    _untouched[key] = gradient

    weak_parameter = weakref.ref(parameter)

    def on_first_gradient(first: Tensor | None) -> None:
        owner = weak_parameter()
        # Dense zeros would make a sparse gradient dense, unlike a momentum that has been loaded.
        if owner is not None and first is not None and first.is_sparse:
            owner.grad = None if is_placeholder(owner.grad) else owner.grad
        note_touched(weak_gradient())
        handle.remove()

    handle = parameter.register_hook(on_first_gradient)


def note_touched(gradient: Tensor | None) -> None:
    """Make `gradient` a real one, even if it is still all zeros."""
    if _untouched:
        _untouched.pop(id(gradient), None)


def is_placeholder(gradient: Tensor | None) -> bool:
    """Return whether `gradient` counts as absent."""
    if gradient is not None and id(gradient) in _untouched:
        if are_all_zero([gradient]):
            return True
        note_touched(gradient)
    return False


def hide_placeholders(optimizer: Optimizer) -> list[tuple[Tensor, Tensor]]:
    """Set them to None for a step, and return them with their parameters."""
    if not _untouched:
        return []
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    hidden = [(each, each.grad) for each in parameters if is_placeholder(each.grad)]
    for parameter, _ in hidden:
        parameter.grad = None
    return hidden


def restore_placeholders(hidden: list[tuple[Tensor, Tensor]]) -> None:
    """Put them back, since the script may have kept references to them."""
    while hidden:
        parameter, gradient = hidden.pop()
        parameter.grad = gradient
