"""Shows the optimizers the calls of PyTorch's clipping functions, where no tensor would.

That is so at stage 2, which has no `.grad`, and for gradients that the script itself has assigned.
Other scripts never have these functions wrapped.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from typing import Any, Callable

from torch import Tensor, nn

from horovod.torch.compiling import eager
from horovod.torch.gradients.watcher import live_watchers


@functools.lru_cache(maxsize=None)
def intercept_clipping() -> None:
    """From now on, run each call inside every watcher's `watch_clipping`."""
    for name in "clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_":
        if hasattr(nn.utils, name):
            _intercept(inspect.unwrap(getattr(nn.utils, name)))


def _intercept(function: Any) -> None:
    """Change the function itself, since the script may have imported it by name."""
    clip = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    clip.__kwdefaults__ = function.__kwdefaults__

    @eager
    def clip_watched(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        with contextlib.ExitStack() as stack:
            for watcher in live_watchers():
                if slots := watcher.slots_of(listed):
                    stack.enter_context(watcher.watch_clipping(slots))
            return clip(listed, *args, **kwargs)

    def forward(*args: Any, _to: Callable[..., Any], **kwargs: Any) -> Any:
        return _to(*args, **kwargs)

    function.__code__, function.__defaults__ = forward.__code__, None
    function.__kwdefaults__ = {"_to": clip_watched}
