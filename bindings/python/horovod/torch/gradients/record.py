"""The state that is kept for each parameter's gradient, and helpers for gradients.

A *placeholder* is a gradient of zeros that Horovod's interface promises where one process would
have None. Until something is written to it, it counts as absent, so that its parameter gets no
weight decay.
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

# A layout says what kind of gradient a rank has. A header returns the maximum over all ranks.
ABSENT = 0
EMPTY = 1  # Sparse, without entries. Zeroing may have changed its number of sparse dimensions.
# The layout of a sparse gradient with entries is EMPTY plus its number of sparse dimensions.
DENSE = 255

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_gradient_of = attrgetter("parameter.grad")
_untouched: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


class GradientRecord:
    """The state of one parameter's gradient. It is one object, since hashing a tensor is slow."""

    __slots__ = (
        *("arrival", "bucket", "is_adopted", "is_channels_last", "is_local", "is_owned"),
        *("is_reduced", "is_sent", "last_pass", "memory_format", "name", "parameter", "passes"),
        *("shared", "stream", "strides"),
    )

    def __init__(self, parameter: Tensor, name: str) -> None:
        self.parameter, self.name = parameter, name
        # If several optimizers have the parameter, only the one that was used last reduces it.
        self.is_owned = False
        self.passes = 0  # Backward passes that have added to the gradient in this step.
        self.last_pass = 0
        self.is_local = False  # The gradient has a part that is not reduced yet.
        self.is_adopted = False  # Autograd has set `.grad`, rather than added to it.
        self.is_sent = False  # It is in flight, so the library may be writing to it.
        self.is_reduced = False  # It has a part that is reduced, and the same on all ranks.
        self.shared: Tensor | None = None  # A copy of that part, once a local part is added.
        self.stream: tuple[int, int] | None = None  # The GPU and the stream that last added to it.
        self.bucket: Any = None
        self.is_channels_last = False  # The value that was last sent in a header.
        self.memory_format = torch.contiguous_format  # The format in which it is sent.
        self.strides: tuple[int, ...] = ()  # The strides of that format.
        self.arrival = 0  # Its position in the order of the last backward pass.

    def forget(self) -> None:
        """Reset the record, as when the gradient has been zeroed."""
        self.passes, self.is_local, self.is_reduced, self.shared = 0, False, False, None

    def choose_memory_format(self, is_same_on_all_ranks: bool) -> None:
        """Send a `channels_last` gradient without a copy, if all ranks have the same formats."""
        stays = self.is_channels_last and is_same_on_all_ranks
        self.memory_format = (
            _CHANNELS_LAST[self.parameter.dim()] if stays else torch.contiguous_format
        )

        form = torch.empty(self.parameter.shape, device="meta", memory_format=self.memory_format)
        self.strides = form.stride()

    @torch.no_grad()
    def add_local(self, part: Tensor) -> None:
        """Add a local part to a reduced gradient, as autograd would."""
        gradient: Any = self.parameter.grad
        self.shared, self.is_local = gradient.clone(), True
        self.parameter.grad = part + gradient if gradient.is_sparse else gradient.add_(part)


def gradients_of(records: Iterable[GradientRecord]) -> list[Any]:
    """Return each `.grad`."""
    return list(map(_gradient_of, records))


def layout_of(gradient: Tensor | None) -> int:
    """Return ABSENT, EMPTY, DENSE, or a value that gives the number of sparse dimensions."""
    if gradient is None:
        return ABSENT
    if not gradient.is_sparse:
        return DENSE
    return EMPTY + gradient.sparse_dim() if len(values_of(gradient)) else EMPTY


def is_channels_last(tensor: Tensor) -> bool:
    """Return whether `tensor` is in `channels_last` format, and not also row-major."""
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
    """Return whether all gradients are zero or None. It stops early, so put small ones first."""
    return not any(each is not None and values_of(each).any() for each in gradients)


def drop_gradients(parameters: Iterable[Tensor]) -> None:
    """Set each `.grad` to None. A gradient that is a view, set up by the script, is zeroed."""
    for parameter in parameters:
        if parameter.grad is not None and is_view(parameter.grad):
            parameter.grad.detach().zero_()
        else:
            parameter.grad = None


def add_placeholder(parameter: Tensor, is_sparse: bool) -> None:
    """Give a trainable parameter a placeholder, unless it has a gradient."""
    if not parameter.requires_grad or parameter.grad is not None:
        return
    parameter.grad = gradient = zero_gradient(parameter, EMPTY if is_sparse else DENSE)
    key, weak_gradient = id(gradient), weakref.ref(gradient)
    _untouched[key] = gradient

    weak_parameter = weakref.ref(parameter)

    def on_first_gradient(first: Tensor | None) -> None:
        owner = weak_parameter()
        # Adding to dense zeros would make a sparse gradient dense, and it must match any loaded
        # momentum.
        if owner is not None and first is not None and first.is_sparse:
            owner.grad = None if is_placeholder(owner.grad) else owner.grad
        note_touched(weak_gradient())
        handle.remove()

    handle = parameter.register_hook(on_first_gradient)


def note_touched(gradient: Tensor | None) -> None:
    """Stop treating `gradient` as a placeholder, even if it is still all zeros."""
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
    """Replace the placeholders by None for a step, and return them with their parameters."""
    if not _untouched:
        return []
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    hidden = [(each, each.grad) for each in parameters if is_placeholder(each.grad)]
    for parameter, _ in hidden:
        parameter.grad = None
    return hidden


def restore_placeholders(hidden: list[tuple[Tensor, Tensor]]) -> None:
    """Put the same placeholders back, since the script may have kept references to them."""
    while hidden:
        parameter, gradient = hidden.pop()
        parameter.grad = gradient
