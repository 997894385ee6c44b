"""The methods that DistributedOptimizer puts in front of those of the user's optimizer class."""

from __future__ import annotations

import contextlib
import types
import warnings
import weakref
from typing import Any, Callable, ClassVar, ContextManager, Iterator, List, Tuple, cast

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer, SparseAdam

from horovod.common.gradient_options import check_passes
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.common.reduce_ops import Adasum
from horovod.torch.collectives.allreduce import allreduce
from horovod.torch.compiling import eager
from horovod.torch.gradients.adasum import combining_changes
from horovod.torch.gradients.local import LocalGradients
from horovod.torch.gradients.placeholders import (
    add_placeholder,
    hide_placeholders,
    restore_placeholders,
)
from horovod.torch.gradients.reducer import GradientReducer
from horovod.torch.gradients.slot import EMPTY, layout_of
from horovod.torch.gradients.transfer import Reduction
from horovod.torch.gradients.watcher import Overflows
from horovod.torch.parameter_names import name_parameters

# Where a `step` is kept that somebody, usually a scheduler, has assigned to the wrapper.
_ASSIGNED_STEP = "_horovod_assigned_step"

_Hidden = List[Tuple[Tensor, Tensor]]


class _Wrapping:
    """All that the wrapper has and the original has not."""

    def __init__(
        self, original: Optimizer, names: dict[Tensor, str], reduction: Reduction, passes: int
    ) -> None:
        self.original, self.reduction = original, reduction
        self.skips_synchronize = self.was_synchronized = False
        self.gradients = (
            LocalGradients(original, names, reduction.process_set, passes)
            if reduction.op == Adasum
            else GradientReducer(original, names, reduction, passes)
        )

    @property
    def combines_changes(self) -> bool:
        return self.reduction.op == Adasum and self.gradients.has_peers

    @eager
    def settle_gradients(self, hidden: _Hidden) -> None:
        # Even when told to skip, end a reduction that other ranks may still be adding to.
        if not self.skips_synchronize or self.gradients.is_reducing:
            self.gradients.synchronize(is_stepping=True)
        hidden += hide_placeholders(self.original)
        if isinstance(self.original, SparseAdam) and torch.__version__ < "2.1":
            for parameter in self.gradients.names:  # It fails on a gradient without entries.
                if layout_of(parameter.grad) == EMPTY:
                    parameter.grad = None

    @eager(compiles_callees=True)
    def evaluate(self, closure: Callable[[], Any], hidden: _Hidden) -> Any:
        restore_placeholders(hidden)
        loss = closure()
        self.settle_gradients(hidden)
        _, op, _, _, process_set = self.reduction
        if isinstance(self.original, LBFGS) and self.gradients.has_peers and op != Adasum:
            # It decides by the loss how often to call the closure, and the ranks must agree.
            own = torch.as_tensor(loss).detach()
            return allreduce(own, None, "LBFGS loss", op=op, process_set=process_set)
        return loss


def distribute(
    optimizer: Optimizer, names: dict[Tensor, str], reduction: Reduction, passes: int
) -> DistributedMixin:
    """Return an instance of a new subclass, which has the very `__dict__` of `optimizer`.

    So whoever holds the original, as a scheduler may, sees the same groups and state even after a
    load. What is the wrapper's own belongs to the subclass.
    """
    base, wrapping = type(optimizer), _Wrapping(optimizer, names, reduction, passes)
    members = {
        "__module__": "horovod.torch.optimizer",
        "_wrapping": wrapping,
        "_parameter_names": names,
        "op": reduction.op,
        "gradient_predivide_factor": reduction.predivide_factor,
        "sparse_as_dense": reduction.sparse_as_dense,
        "process_set": reduction.process_set,
    }
    bases = (DistributedMixin,) if base is Optimizer else (DistributedMixin, base)
    subclass: Any = type(base.__name__, bases, members)
    distributed = cast(DistributedMixin, object.__new__(subclass))
    distributed.__dict__ = vars(optimizer)
    vars(optimizer).pop(_ASSIGNED_STEP, None)
    # A class lives until the next garbage collection, but the hooks must go with the wrapper.
    weakref.finalize(distributed, _release, weakref.ref(subclass)).atexit = False
    wrapping.gradients.attach()
    if wrapping.combines_changes:
        for slot in wrapping.gradients.slots:
            add_placeholder(slot.parameter, isinstance(optimizer, SparseAdam))
    return distributed


def _release(weak_class: Callable[[], Any]) -> None:
    if (subclass := weak_class()) is not None:
        del subclass._wrapping


class _Step(property):
    """Keeps the wrapper's `step` apart from one that is in the shared `__dict__`."""

    hooked = True  # Otherwise PyTorch would run its step hooks here as well as in the base class.

    def __call__(self, optimizer: DistributedMixin, *args: Any, **kwargs: Any) -> Any:
        return optimizer._horovod_step(*args, **kwargs)


class DistributedMixin(Optimizer):
    """What every result of `DistributedOptimizer` is an instance of."""

    is_distributed = True
    op: int
    process_set: ProcessSet
    _wrapping: ClassVar[_Wrapping]

    @property
    def backward_passes_per_step(self) -> int:
        """How many backward passes are summed locally before a reduction."""
        return self._wrapping.gradients.passes_per_step

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        self.set_backward_passes_per_step(passes)

    @eager
    def set_backward_passes_per_step(self, passes: int) -> None:
        """Change `backward_passes_per_step`, and restart the count."""
        check_passes(passes)
        self._wrapping.gradients.restart_count()
        self._wrapping.gradients.passes_per_step = passes

    @eager
    def synchronize(self) -> None:
        """Reduce the gradients now, unless backward has done so. With `Adasum`, do nothing."""
        self._wrapping.gradients.synchronize()
        self._wrapping.gradients.restart_count()
        self._wrapping.was_synchronized = True

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Tell `step`, inside this context, that `synchronize` has been called already."""
        if self._wrapping.combines_changes:
            raise AssertionError(
                "skip_synchronize() is not supported with op=hvd.Adasum, where step() itself "
                "combines the ranks' results; call step() without it"
            )
        wrapping = self._wrapping
        previous, wrapping.skips_synchronize = wrapping.skips_synchronize, True
        try:
            yield
        finally:
            wrapping.skips_synchronize = previous

    @eager(compiles_callees=True)
    def _horovod_step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Step with the reduced gradients, including those that `closure` computes."""
        wrapping, gradients = self._wrapping, self._wrapping.gradients
        if wrapping.was_synchronized and gradients.has_reduced and not wrapping.skips_synchronize:
            warnings.warn(
                "optimizer.step() called without optimizer.skip_synchronize() after "
                "optimizer.synchronize(). The gradients are not reduced a second time.",
                stacklevel=2,
            )
        wrapping.was_synchronized = False
        # A scheduler that was made on the original has put a `step` of its own there.
        base_step = vars(self).get("step") or super().step
        combining: ContextManager[None] = contextlib.nullcontext()
        if isinstance(gradients, LocalGradients):
            gradients.enter()
            if gradients.has_peers:
                combining = combining_changes(gradients, wrapping.reduction.compression)
        hidden: _Hidden = []
        try:
            with combining:
                if closure is None:
                    wrapping.settle_gradients(hidden)
                    result = base_step(**kwargs)
                else:
                    result = base_step(lambda: wrapping.evaluate(closure, hidden), **kwargs)
        finally:
            restore_placeholders(hidden)
        gradients.note_step()
        return result

    step = _Step(
        lambda self: (
            vars(self).get(_ASSIGNED_STEP) or types.MethodType(DistributedMixin._horovod_step, self)
        ),
        lambda self, step: vars(self).update({_ASSIGNED_STEP: step}),
        lambda self: vars(self).pop(_ASSIGNED_STEP),
    )

    @eager
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Reset the gradients like the base class, and restart the count of passes."""
        self._wrapping.gradients.discard()
        self._wrapping.was_synchronized = False
        super().zero_grad(*args, **kwargs)

    @eager
    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Load the state like the base class, and restart the count of passes."""
        self._wrapping.gradients.restart_count()
        return super().load_state_dict(*args, **kwargs)

    @eager
    def add_param_group(self, *args: Any, **kwargs: Any) -> None:
        """Add parameters like the base class, and reduce their gradients too."""
        super().add_param_group(*args, **kwargs)
        self._wrapping.gradients.cover()

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # The class has no name that pickle could find, and hooks and handles cannot be copied.
        wrapping = self._wrapping
        names = name_parameters(self, wrapping.gradients.names)
        options = names, wrapping.reduction, self.backward_passes_per_step
        return _rebuild, (wrapping.original, self.process_set is global_process_set, *options)

    def _horovod_unscale(self, look: Callable[[object], Overflows], zero: Tensor) -> Overflows:
        return self._wrapping.gradients.unscale(lambda: look(self), zero)


def _rebuild(
    original: Optimizer,
    is_global: bool,
    names: dict[Tensor, str],
    reduction: Reduction,
    passes: int,
) -> DistributedMixin:
    if is_global:  # Of this job, which may have another size.
        reduction = reduction._replace(process_set=global_process_set)
    return distribute(original, names, reduction, passes)
