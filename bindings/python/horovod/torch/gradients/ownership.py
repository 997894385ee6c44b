"""Makes sure that a gradient's memory is its own, before anything overwrites it.

Autograd may adopt a view as `.grad`, as for `hidden + bias.unsqueeze(0)`. That memory is then also
the gradient that backward has yet to pass on to earlier layers, or another parameter's.
"""

from __future__ import annotations

from typing import Any, Iterable

import torch
from torch import Tensor

_count_users = getattr(torch._C, "_storage_Use_Count", None)
_MARK = "_horovod_owns_memory"


def own_gradient(parameter: Tensor) -> Tensor:
    """Return the dense `.grad`, after replacing it by a copy if it may share its memory."""
    gradient: Any = parameter.grad
    # What autograd adopts has no base. A view that has one is the script's own arrangement.
    if gradient._base is None and not hasattr(gradient, _MARK):
        if not _is_sole_user(gradient):
            parameter.grad = gradient = gradient.clone()
        setattr(gradient, _MARK, True)  # Later passes add to it in place.
    owned: Tensor = gradient
    return owned


def drop_gradients(parameters: Iterable[Tensor]) -> None:
    """Set each `.grad` to None, or to zeros where it is a view that the script has arranged."""
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad._base is not None:
            parameter.grad.detach().zero_()
        else:
            parameter.grad = None


def _is_sole_user(tensor: Tensor) -> bool:
    if _count_users is None:
        return False
    storage = tensor.untyped_storage()
    return bool(_count_users(storage._cdata) <= 2)  # The tensor, and this very object.
