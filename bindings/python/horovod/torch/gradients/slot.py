"""What an optimizer keeps about one parameter's gradient, and the forms that a gradient takes.

Gradients of zeros that Horovod's interface promises where one process would have None.

Until something is written to one, it counts as absent, so that its parameter is not decayed.
"""

from __future__ import annotations

import weakref
from operator import attrgetter
from typing import Any, Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer

from horovod.torch.buffers import new_sparse
from horovod.torch.internals import is_view, values_of

# A layout says what gradient a rank has. In a header the greatest wins.
ABSENT = 0
EMPTY = 1  # Sparse without entries. Zeroing may have changed its number of sparse dimensions.
# In between: EMPTY plus the number of sparse dimensions.
DENSE = 255

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_gradient_of = attrgetter("parameter.grad")
_untouched: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


class Slot:
    """One record for all fields, because hashing a tensor is slow."""

    __slots__ = (
        *("arrival", "bucket", "is_adopted", "is_channels_last", "is_local", "is_owned"),
        *("is_reduced", "is_sent", "last_pass", "memory_format", "name", "parameter", "passes"),
        *("shared", "stream", "strides"),
    )

    def __init__(self, parameter: Tensor, name: str) -> None:
        self.parameter, self.name = parameter, name
        # Of several optimizers with one parameter, only the one that was used last reduces it.
        self.is_owned = False
        self.passes = 0  # How many have added to the gradient in this step.
        self.last_pass = 0
        self.is_local = False  # The gradient has a part that the other ranks have not seen.
        self.is_adopted = False  # Autograd has made it, rather than added to it.
        self.is_sent = False  # The library may be writing to it.
        self.is_reduced = False  # It has a part that all ranks share.
        self.shared: Tensor | None = None  # That part, once a local one is added to it.
        self.stream: tuple[int, int] | None = None  # The GPU and the stream that last added to it.
        self.bucket: Any = None
        self.is_channels_last = False  # As last told to the other ranks.
        self.memory_format = torch.contiguous_format  # In which the gradient travels.
        self.strides: tuple[int, ...] = ()  # Those of that format.
        self.arrival = 0  # Its place in the order of the last backward pass.

    def forget(self) -> None:
        """Start again, as when the gradient has been zeroed."""
        self.passes, self.is_local, self.is_reduced, self.shared = 0, False, False, None

    def choose_memory_format(self, is_same_on_all_ranks: bool) -> None:
        """Let a `channels_last` gradient travel as it lies, if it does so on every rank."""
        stays = self.is_channels_last and is_same_on_all_ranks
        self.memory_format = (
            _CHANNELS_LAST[self.parameter.dim()] if stays else torch.contiguous_format
        )

        form = torch.empty(self.parameter.shape, device="meta", memory_format=self.memory_format)
        self.strides = form.stride()

    @torch.no_grad()
    def add_local(self, part: Tensor) -> None:
        """Add to a reduced gradient, as autograd would."""
        gradient: Any = self.parameter.grad
        self.shared, self.is_local = gradient.clone(), True
        self.parameter.grad = part + gradient if gradient.is_sparse else gradient.add_(part)


def gradients_of(slots: Iterable[Slot]) -> list[Any]:
    """Return each `.grad`."""
    return list(map(_gradient_of, slots))


def layout_of(gradient: Tensor | None) -> int:
    """Return ABSENT, EMPTY, DENSE, or a value that gives the number of sparse dimensions."""
    if gradient is None:
        return ABSENT
    if not gradient.is_sparse:
        return DENSE
    return EMPTY + gradient.sparse_dim() if len(values_of(gradient)) else EMPTY


def is_channels_last(tensor: Tensor) -> bool:
    """Return whether `tensor` has that memory format, and is not in row-major order."""
    layout = _CHANNELS_LAST.get(tensor.dim())
    return (
        layout is not None
        and not tensor.is_contiguous()
        and tensor.is_contiguous(memory_format=layout)
    )


def zero_gradient(parameter: Tensor, layout: int = DENSE) -> Tensor:
    """Return a gradient of zeros."""
    if layout == DENSE:
        return torch.zeros_like(parameter)
    sparse_dims = max(layout - EMPTY, 1)
    indices = torch.empty((sparse_dims, 0), dtype=torch.int64, device=parameter.device)
    values = parameter.new_empty((0, *parameter.shape[sparse_dims:]))
    return new_sparse(indices, values, parameter.shape)


def are_all_zero(gradients: Iterable[Tensor | None]) -> bool:
    """Return whether none has a value. It stops at the first that has, so put small ones first."""
    return not any(each is not None and values_of(each).any() for each in gradients)


def drop_gradients(parameters: Iterable[Tensor]) -> None:
    """Set each `.grad` to None, or to zeros where it is a view that the script has arranged."""
    for parameter in parameters:
        if parameter.grad is not None and is_view(parameter.grad):
            parameter.grad.detach().zero_()
        else:
            parameter.grad = None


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
