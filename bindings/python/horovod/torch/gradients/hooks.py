"""Learns from autograd when a gradient is complete, and when a backward pass is."""

from __future__ import annotations

import weakref
from typing import Any, Callable

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

_engine = torch.autograd.Variable._execution_engine


class GradientHook:
    """Calls `function(owner, id(parameter))` each time a gradient has been accumulated."""

    def __init__(self, parameter: Tensor, owner: Any, function: Callable[[Any, int], None]) -> None:
        # Weakly, or the parameter would keep a discarded optimizer alive and reducing.
        weak_owner, key = weakref.ref(owner), id(parameter)

        def call(*_: object) -> None:
            live_owner = weak_owner()
            if live_owner is not None:
                function(live_owner, key)

        self.handle: RemovableHandle
        if hasattr(parameter, "register_post_accumulate_grad_hook"):
            self.handle = parameter.register_post_accumulate_grad_hook(call)
        else:
            # Before PyTorch 2.1 the hook goes on the graph node, which lives only while held.
            with torch.enable_grad():
                view: Any = parameter.view_as(parameter)
            self._accumulator = view.grad_fn.next_functions[0][0]
            self.handle = self._accumulator.register_hook(call)


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass, have `callback` run as that pass ends."""
    _engine.queue_callback(callback)


def is_in_backward() -> bool:
    """Return whether this thread is inside a backward pass."""
    try:
        after_backward(lambda: None)  # PyTorch 1.13 has no way to ask.
    except RuntimeError:
        return False
    return True
