"""`DistributedOptimizer`, which makes any PyTorch optimizer step with the gradients of all ranks.

This module wraps the optimizer and overrides its methods. The work during backward is in
`gradients/`: start with `reducer`.
"""

from __future__ import annotations

import contextlib
import types
import warnings
import weakref
from typing import (
    Any,
    Callable,
    ClassVar,
    ContextManager,
    Iterable,
    Iterator,
    List,
    Sequence,
    Tuple,
    cast,
)

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer, SparseAdam

from horovod.common.gradient_options import (
    check_op,
    check_passes,
    check_predivide_factor,
    read_groups,
)
from horovod.common.layout import size
from horovod.common.life_cycle import is_elastic
from horovod.common.process_sets import ProcessSet, global_process_set, id_of
from horovod.common.reduce_ops import (
    Adasum,
    Average,
    Max,
    Min,
    Product,
    check_adasum,
    choose_op,
)
from horovod.torch.collectives.allreduce import allreduce
from horovod.torch.compiling import eager
from horovod.torch.compression import Compression, Compressor
from horovod.torch.gradients.local import LocalGradients, combining_changes
from horovod.torch.gradients.record import (
    EMPTY,
    add_placeholder,
    hide_placeholders,
    layout_of,
    restore_placeholders,
)
from horovod.torch.gradients.reducer import GradientReducer
from horovod.torch.gradients.transfer import Reduction
from horovod.torch.gradients.watcher import Overflows, name_parameters, read_names
from horovod.torch.internals import is_pytorch_at_least

# The attribute that holds a `step` that was assigned to the wrapper, usually by a scheduler.
_ASSIGNED_STEP = "_horovod_assigned_step"

_Hidden = List[Tuple[Tensor, Tensor]]


def DistributedOptimizer(  # noqa: N802
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Compressor = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | Sequence[Sequence[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> _DistributedOptimizer:
    """Wrap an optimizer so that it steps with the gradients of all ranks.

    The gradients are reduced during backward, and are final when the last `backward()` of a step
    returns. The result is an instance of a subclass of `type(optimizer)`. It shares its state and
    parameter groups with `optimizer`, and adds the methods `synchronize`, `skip_synchronize` and
    `set_backward_passes_per_step`.

    Args:
        optimizer: Any `torch.optim.Optimizer`. Call `step` on the result, not on this.
        named_parameters: Usually `model.named_parameters()`. The ranks match their parameters by
            these names, and errors show them.
        compression: Applied to each dense gradient before it is reduced.
        backward_passes_per_step: How many backward passes are accumulated locally before the
            gradients are reduced.
        op: How the ranks' gradients are combined. With `Adasum` each rank steps with its own
            gradients, and the resulting changes of the weights are combined.
        gradient_predivide_factor: Gradients are divided by this before `Average` sums them, and
            multiplied by it afterwards.
        num_groups: Deprecated form of `groups`.
        groups: Lists of parameters, or a number of lists. It has no effect, since gradients are
            always reduced in buckets.
        sparse_as_dense: Reduce sparse gradients as dense ones. `.grad` is sparse either way.
        process_set: The ranks that take part. On the other ranks the optimizer steps alone.
    """
    given = Reduction(compression, op, gradient_predivide_factor, sparse_as_dense, process_set)
    names, reduction = read_options(
        optimizer, named_parameters, given, backward_passes_per_step, num_groups, groups
    )
    return distribute(optimizer, names, reduction, backward_passes_per_step)


def read_options(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None,
    reduction: Reduction,
    backward_passes_per_step: int,
    num_groups: int,
    groups: int | Sequence[Sequence[Tensor]] | None,
) -> tuple[dict[Tensor, str], Reduction]:
    """Check the arguments of `DistributedOptimizer`, and return the names and the reduction."""
    _, op, gradient_predivide_factor, sparse_as_dense, process_set = reduction
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"Expected a torch.optim.Optimizer, not {type(optimizer).__name__}")
    if getattr(optimizer, "is_distributed", False):
        raise ValueError("This optimizer is distributed already; wrap it only once")
    size()  # Raises unless Horovod is initialized.
    # In an elastic job, a new worker can register the set only once it trains.
    if not is_elastic():
        id_of(process_set)
    op = choose_op(op)
    check_passes(backward_passes_per_step)
    _check_op(op, optimizer, sparse_as_dense, process_set)
    check_predivide_factor(gradient_predivide_factor, op)
    names = read_names(optimizer, named_parameters)
    read_groups(groups, num_groups, torch.is_tensor, lambda each: names.get(each, "?"))
    return names, reduction._replace(op=op)


def _check_op(
    op: int, optimizer: Optimizer, sparse_as_dense: bool, process_set: ProcessSet
) -> None:
    check_op(op)
    if op == Adasum:
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        check_adasum(process_set, not all(each.is_cpu for each in parameters))
    if op in (Min, Max, Product) and isinstance(optimizer, SparseAdam) and not sparse_as_dense:
        raise NotImplementedError(
            "The gradients of SparseAdam are sparse, which needs op=hvd.Average or op=hvd.Sum; "
            "for another op, pass sparse_as_dense=True"
        )


class _Wrapping:
    """The wrapper's own state. It cannot be in `__dict__`, which the original optimizer shares."""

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
        # Even inside `skip_synchronize`, finish a reduction that other ranks may still add to.
        if not self.skips_synchronize or self.gradients.is_reducing:
            self.gradients.synchronize(is_stepping=True)
        hidden += hide_placeholders(self.original)
        if isinstance(self.original, SparseAdam) and not is_pytorch_at_least("2.1"):
            # The old SparseAdam fails on a gradient without entries.
            for parameter in self.gradients.names:
                if layout_of(parameter.grad) == EMPTY:
                    parameter.grad = None

    @eager(compiles_callees=True)
    def evaluate(self, closure: Callable[[], Any], hidden: _Hidden) -> Any:
        restore_placeholders(hidden)
        loss = closure()
        self.settle_gradients(hidden)
        _, op, _, _, process_set = self.reduction
        if isinstance(self.original, LBFGS) and self.gradients.has_peers and op != Adasum:
            # LBFGS decides from the loss how often to call the closure, so all ranks need the same
            # loss.
            own = torch.as_tensor(loss).detach()
            return allreduce(own, None, "LBFGS loss", op=op, process_set=process_set)
        return loss


def distribute(
    optimizer: Optimizer, names: dict[Tensor, str], reduction: Reduction, passes: int
) -> _DistributedOptimizer:
    """Return an instance of a new subclass that shares the `__dict__` of `optimizer`.

    So code that holds the original, such as a scheduler, sees the same groups and state, even after
    `load_state_dict`. The wrapper's own state is stored on the subclass.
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
    bases = (_DistributedOptimizer,) if base is Optimizer else (_DistributedOptimizer, base)
    subclass: Any = type(base.__name__, bases, members)
    distributed = cast(_DistributedOptimizer, object.__new__(subclass))
    distributed.__dict__ = vars(optimizer)
    vars(optimizer).pop(_ASSIGNED_STEP, None)
    # A class lives until the next garbage collection, but the hooks must be removed with the
    # wrapper.
    weakref.finalize(distributed, _release, weakref.ref(subclass)).atexit = False
    wrapping.gradients.attach()
    if wrapping.combines_changes:
        for record in wrapping.gradients.records:
            add_placeholder(record.parameter, isinstance(optimizer, SparseAdam))
    return distributed


def _release(weak_class: Callable[[], Any]) -> None:
    if (subclass := weak_class()) is not None:
        del subclass._wrapping


class _Step(property):
    """The wrapper's `step`. As a property, it is not shadowed by one in the shared `__dict__`."""

    hooked = True  # Otherwise PyTorch would run its step hooks here as well as in the base class.

    def __call__(self, optimizer: _DistributedOptimizer, *args: Any, **kwargs: Any) -> Any:
        return optimizer._horovod_step(*args, **kwargs)


# Ludwig imports this class by Horovod's name for it.
class _DistributedOptimizer(Optimizer):
    """The methods that `DistributedOptimizer` adds to the optimizer's class, or overrides."""

    is_distributed = True
    op: int
    process_set: ProcessSet
    _wrapping: ClassVar[_Wrapping]

    @property
    def backward_passes_per_step(self) -> int:
        """How many backward passes are accumulated locally before the gradients are reduced."""
        return self._wrapping.gradients.passes_per_step

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        self.set_backward_passes_per_step(passes)

    @eager
    def set_backward_passes_per_step(self, passes: int) -> None:
        """Change `backward_passes_per_step`, and count the passes of this step from 0."""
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
        """Return a context in which `step` assumes that `synchronize` has been called already."""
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
        # A scheduler that was created on the original has put its own `step` into `__dict__`.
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
            vars(self).get(_ASSIGNED_STEP)
            or types.MethodType(_DistributedOptimizer._horovod_step, self)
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
        self._wrapping.gradients.refresh()

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # pickle cannot find the class by name, and cannot copy hooks and handles. So wrap again on
        # loading.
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
) -> _DistributedOptimizer:
    if is_global:  # Use the global set of the current job, whose size may differ.
        reduction = reduction._replace(process_set=global_process_set)
    return distribute(original, names, reduction, passes)
