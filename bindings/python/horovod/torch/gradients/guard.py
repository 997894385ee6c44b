"""Makes a script wait when it touches a `.grad` that is still being reduced.

Waiting at the end of backward would be simpler, but can deadlock: a rank whose backward reached
none of the parameters starts its reductions only in `step`, and may run other collectives first.
So the wait is put off until a gradient is needed. To see that, each parameter belongs to a subclass
of its own class for a while, in which `grad` is a property.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable, Iterable

import torch
from torch import Tensor

from horovod.torch.gradients.hooks import is_in_backward

# By the id of the parameter, which its guard keeps alive.
_guards: dict[int, weakref.ref[GradientGuard]] = {}


class GradientGuard:
    """While armed, calls `settle` before a `.grad` is read or assigned.

    That call must not change the classes back. torch.compile reads `.grad` as it compiles, and
    would then record other classes than it meets at the next step, and compile again for ever.
    """

    def __init__(self, settle: Callable[[], None]) -> None:
        self.settle = weakref.WeakMethod(settle)
        self.is_armed = False
        self._classes: list[tuple[Tensor, type[Tensor]]] = []
        weakref.finalize(self, _restore_classes, self._classes)

    def raise_over(self, parameters: Iterable[Tensor]) -> None:
        """Guard these parameters too, and arm."""
        self.is_armed = True
        weak_self = weakref.ref(self)
        for parameter in parameters:
            if id(parameter) not in _guards:
                self._classes.append((parameter, type(parameter)))
                _guards[id(parameter)] = weak_self
                parameter.__class__ = _guarded_class(type(parameter))

    def lower(self) -> None:
        """Give the parameters their own classes back."""
        self.is_armed = False
        _restore_classes(self._classes)


def _restore_classes(classes: list[tuple[Tensor, type[Tensor]]]) -> None:
    for parameter, original in classes:
        _guards.pop(id(parameter), None)
        parameter.__class__ = original
    classes.clear()


def _settle(parameter: Tensor) -> None:
    weak_guard = _guards.get(id(parameter))
    guard = weak_guard() if weak_guard else None
    settle = guard.settle() if guard and guard.is_armed else None
    # Inside backward, more gradients are to come.
    if settle and not is_in_backward():
        settle()


@functools.lru_cache(maxsize=None)
def _guarded_class(original: Any) -> type[Tensor]:
    def read(parameter: Tensor) -> Any:
        _settle(parameter)
        return original.grad.__get__(parameter)

    def assign(parameter: Tensor, gradient: Tensor | None) -> None:
        _settle(parameter)
        original.grad.__set__(parameter, gradient)

    def unguarded(method: str) -> Callable[..., Any]:
        def call(parameter: Tensor, *arguments: object) -> Any:
            guarded, parameter.__class__ = type(parameter), original
            try:
                return getattr(parameter, method)(*arguments)
            finally:
                parameter.__class__ = guarded

        return call

    members = {
        "__slots__": (),
        "__module__": original.__module__,
        "grad": property(read, assign, lambda parameter: assign(parameter, None)),
        # Copies must not inherit the class, nor printing show it.
        "__deepcopy__": unguarded("__deepcopy__"),
        "__reduce_ex__": unguarded("__reduce_ex__"),
        "__repr__": unguarded("__repr__"),
    }
    if original is Tensor:  # Nor must the results of operations.
        members["__torch_function__"] = torch._C._disabled_torch_function_impl
    return type(original.__name__, (original,), members)
