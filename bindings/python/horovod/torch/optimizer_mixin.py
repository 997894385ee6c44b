"""The methods that DistributedOptimizer puts in front of those of the user's optimizer class."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any, Callable, Iterator, Sequence, cast

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer, SparseAdam

from horovod.common.gradient_options import check_passes
from horovod.common.layout import size
from horovod.common.life_cycle import is_elastic, is_initialized
from horovod.common.process_sets import global_process_set
from horovod.common.reduce_ops import Adasum
from horovod.torch.collectives.allreduce import allreduce
from horovod.torch.compiling import eager
from horovod.torch.gradients.adasum import combining_changes, share_overflow
from horovod.torch.gradients.exchange import Reduction
from horovod.torch.gradients.layouts import gradient_of, zero_gradient
from horovod.torch.gradients.ownership import drop_gradients
from horovod.torch.gradients.reducer import GradientReducer
from horovod.torch.live_optimizers import enlist
from horovod.torch.parameter_names import name_parameters
from horovod.torch.unscaling import UnscalingAware


def distribute(
    optimizer: Optimizer,
    names: dict[Tensor, str],
    reduction: Reduction,
    passes: int,
    groups: Sequence[Sequence[Tensor]],
) -> DistributedMixin:
    """Share `optimizer`'s attributes with an instance of a new subclass.

    No constructor runs: it might need arguments that we cannot know, and would lose the state.
    """
    base = type(optimizer)
    bases = (DistributedMixin,) if base is Optimizer else (DistributedMixin, base)
    members = {"__module__": "horovod.torch.optimizer", "_plain_class": base}
    distributed = cast(DistributedMixin, object.__new__(type(base.__name__, bases, members)))
    vars(distributed).update(vars(optimizer))
    # A scheduler plants its own `step` on the instance, which would bypass the reduction.
    vars(distributed).pop("step", None)
    reducer = GradientReducer(reduction, passes, groups, isinstance(optimizer, SparseAdam))
    distributed._attach(reducer, names)
    enlist(distributed)
    return distributed


class DistributedMixin(UnscalingAware):
    """What every result of `DistributedOptimizer` is an instance of."""

    is_distributed = True
    _plain_class: type[Optimizer]

    def _attach(self, reducer: GradientReducer, names: dict[Tensor, str]) -> None:
        _, self.op, self.gradient_predivide_factor, self.sparse_as_dense, self.process_set = (
            reducer.reduction
        )
        self._reducer = reducer
        self._parameter_names = names
        self._current_names: dict[Tensor, str] = {}
        self._named_ids: list[list[int]] = []
        self._skips_synchronize = False
        self._was_synchronized = False
        self._has_peers: bool | None = None
        if not is_initialized():  # A checkpoint may be unpickled before init, or with no job.
            return
        for parameter in self._cover_parameters(keeps_gradients=False):
            if self._combines_changes and parameter.requires_grad and parameter.grad is None:
                parameter.grad = zero_gradient(parameter, int(isinstance(self, SparseAdam)))

    @property
    def backward_passes_per_step(self) -> int:
        """How many backward passes are summed locally before a reduction."""
        return self._reducer.passes_per_round

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        self.set_backward_passes_per_step(passes)

    @eager
    def set_backward_passes_per_step(self, passes: int) -> None:
        """Change `backward_passes_per_step`, and restart the count."""
        check_passes(passes)
        self._reducer.restart_count(passes)

    @eager
    def synchronize(self) -> None:
        """Wait until every `.grad` holds the reduced gradient. With `Adasum`, do nothing.

        A trainable parameter that this rank did not use contributes zeros.
        """
        self._reduce_gradients()
        self._reducer.release_parameters()
        self._was_synchronized = True

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Tell `step`, inside this context, that `synchronize` has been called already."""
        if self._combines_changes:
            raise AssertionError(
                "skip_synchronize() is not supported with op=hvd.Adasum, where step() itself "
                "combines the ranks' results; call step() without it"
            )
        previous, self._skips_synchronize = self._skips_synchronize, True
        try:
            yield
        finally:
            self._skips_synchronize = previous

    @eager(compiles_callees=True)
    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Wait for the reduced gradients, including those that `closure` computes, and step."""
        if self.op == Adasum:
            names = self._cover_parameters(keeps_gradients=True)
            if self._combines_changes:
                with combining_changes(names, self._reducer.reduction.compression):
                    return super().step(*([] if closure is None else [closure]), **kwargs)
        if self._was_synchronized and self._reducer.is_reduced and not self._skips_synchronize:
            warnings.warn(
                "optimizer.step() called without optimizer.skip_synchronize() after "
                "optimizer.synchronize(). The gradients are not reduced a second time.",
                stacklevel=2,
            )
        try:
            if closure is None:
                self._settle_gradients()
                return super().step(**kwargs)
            if self._reducer.is_reducing:  # Some optimizers read gradients before the closure.
                self._reduce_gradients()
            self._reducer.release_parameters()
            return super().step(lambda: self._evaluate(closure), **kwargs)
        finally:
            self._reducer.is_reduced = self._was_synchronized = False

    # The base class's step runs PyTorch's step hooks. Unmarked, this one would run them too.
    step.hooked = True  # type: ignore[attr-defined]

    @eager
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Reset the gradients like the base class, including any that are being reduced."""
        self._reducer.discard_round()
        self._was_synchronized = False
        self._cover_parameters(keeps_gradients=False)
        super().zero_grad(*args, **kwargs)

    @eager
    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """Load the state like the base class, drop pending reductions, and restart the count."""
        self._reducer.discard_round()
        super().load_state_dict(*args, **kwargs)

    @eager
    def add_param_group(self, *args: Any, **kwargs: Any) -> None:
        """Add parameters like the base class, and reduce their gradients too."""
        if self._reducer.is_reducing:  # The ranks may have been told which parameters there are.
            self._reduce_gradients()
        super().add_param_group(*args, **kwargs)
        self._cover_parameters(keeps_gradients=False)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # The class has no name that pickle could find, and hooks and handles cannot be copied.
        reducer = self._reducer
        names = name_parameters(self, self._parameter_names)
        options = names, reducer.reduction, reducer.passes_per_round, reducer.groups
        is_global = self.process_set is global_process_set
        return _rebuild, (self._plain_class, self.__getstate__(), is_global, *options)

    @property
    def _combines_changes(self) -> bool:
        return self.op == Adasum and bool(self._has_peers)

    def _abandon_step(self) -> None:
        """Give up on the reductions in flight, since the job is about to be left."""
        self._reducer.abandon_round()
        self._was_synchronized = False

    def _start_afresh(self) -> None:
        """After an elastic reset, be like the optimizer of a worker that has just started."""
        self._abandon_step()
        drop_gradients(name_parameters(self, self._parameter_names))
        # With its new rank, this process may have entered or left the set.
        self._has_peers = self._can_have_peers()
        if not self._has_peers:
            self._reducer.cover({}, keeps_gradients=False)

    def _can_have_peers(self) -> bool:
        # A job of one rank has nothing to reduce, unless it can grow.
        return (size() > 1 or is_elastic()) and bool(self.process_set.included())

    def _cover_parameters(self, keeps_gradients: bool) -> dict[Tensor, str]:
        """Catch up with parameters that were added or unfrozen, and return all."""
        if self._has_peers is None:
            self._has_peers = self._can_have_peers()
        # The names hold the parameters, so their ids are not used again meanwhile.
        ids = [list(map(id, group["params"])) for group in self.__dict__["param_groups"]]
        if ids != self._named_ids:
            self._current_names = name_parameters(self, self._parameter_names)
            self._parameter_names.update(self._current_names)
            self._named_ids = ids
        if self._has_peers and not self._combines_changes:
            self._reducer.cover(self._current_names, keeps_gradients)
        return self._current_names

    @eager
    def _reduce_gradients(self) -> None:
        self._cover_parameters(keeps_gradients=True)
        if self._has_peers and not self._combines_changes:
            self._reducer.finish_round()

    def _groups_to_unscale(self) -> list[dict[str, Any]]:
        self._reduce_gradients()  # After a short accumulation, they are still this rank's own.
        if self._combines_changes:
            share_overflow(name_parameters(self, self._parameter_names))
        return self.param_groups

    def _settle_gradients(self) -> None:
        # Even when told to skip, never step with a gradient that is being overwritten.
        if not self._skips_synchronize or self._reducer.is_reducing:
            self._reduce_gradients()
        self._reducer.release_parameters()
        if isinstance(self, SparseAdam) and torch.__version__ < "2.1":
            for parameter in self._parameter_names:  # It fails on a gradient without entries.
                parameter.grad = gradient_of(parameter)

    @eager(compiles_callees=True)
    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        loss = closure()
        self._settle_gradients()
        if self._has_peers and isinstance(self, LBFGS):
            # It decides by the loss how often to call the closure, and the ranks must agree.
            own = torch.as_tensor(loss).detach()
            return allreduce(own, None, "LBFGS loss", op=self.op, process_set=self.process_set)
        return loss


def _rebuild(
    plain_class: type[Optimizer],
    state: dict[str, Any],
    is_global: bool,
    names: dict[Tensor, str],
    reduction: Reduction,
    *options: Any,
) -> DistributedMixin:
    optimizer = object.__new__(plain_class)
    optimizer.__setstate__(state)
    if is_global:  # Of this job, which may have another size.
        reduction = reduction._replace(process_set=global_process_set)
    return distribute(optimizer, names, reduction, *options)
