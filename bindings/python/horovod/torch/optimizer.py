"""Makes any PyTorch optimizer step with the gradients of all ranks."""

from __future__ import annotations

import contextlib
import math
import os
import warnings
from typing import Any, Callable, Iterable, Iterator, Sequence, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from horovod.common.layout import size
from horovod.common.process_sets import ProcessSet, global_process_set, id_of
from horovod.common.reduce_ops import Average, choose_op
from horovod.torch.collectives.allreduce import allreduce
from horovod.torch.compression import Compression, Compressor
from horovod.torch.gradient_reducer import GradientReducer, Reduction
from horovod.torch.parameter_names import name_parameters, read_names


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
    """Return an optimizer like `optimizer` that first reduces the gradients over all ranks.

    Each gradient starts on its way during backward, and `step` waits for them. The result is an
    instance of a subclass of `type(optimizer)`, with its state, defaults and parameter groups.

    Args:
        optimizer: Any `torch.optim.Optimizer`. Use only the result from here on.
        named_parameters: Usually `model.named_parameters()`. The names appear in errors, and must
            differ between two optimizers that one backward pass reaches.
        compression: Applied to each gradient for the reduction.
        backward_passes_per_step: How many backward passes are summed locally before a reduction.
        op: How the ranks' gradients are combined.
        gradient_predivide_factor: Gradients are divided by this before `Average` sums them, and
            multiplied by it afterwards.
        num_groups: Not supported. Gradients that are ready together are fused by themselves.
        groups: Likewise.
        sparse_as_dense: Kept as an attribute. A sparse gradient is an error either way.
        process_set: The ranks that take part.
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"Expected a torch.optim.Optimizer, not {type(optimizer).__name__}")
    if isinstance(optimizer, _DistributedOptimizer):
        raise ValueError("This optimizer is distributed already; wrap it only once")
    if num_groups != 0 or groups is not None:
        raise NotImplementedError("groups= and num_groups= are not supported; leave them out")
    id_of(process_set)
    _check_passes(backward_passes_per_step)
    _check_predivide_factor(gradient_predivide_factor, op)
    reduction = Reduction(compression, choose_op(op), gradient_predivide_factor)
    names = read_names(optimizer, named_parameters)

    distributed = _recast(optimizer)
    distributed.op = reduction.op
    distributed.gradient_predivide_factor = gradient_predivide_factor
    distributed.sparse_as_dense = sparse_as_dense
    distributed.process_set = process_set
    distributed._attach(GradientReducer(reduction, backward_passes_per_step), names)
    return distributed


class _DistributedOptimizer(Optimizer):
    """The methods that go in front of those of the user's optimizer class."""

    op: int
    gradient_predivide_factor: float
    sparse_as_dense: bool
    process_set: ProcessSet

    def _attach(self, reducer: GradientReducer, names: dict[Tensor, str]) -> None:
        self._reducer = reducer
        self._parameter_names = names
        self._skips_synchronize = False
        # A job of one rank has nothing to reduce, unless it can grow.
        self._has_peers = size() > 1 or os.environ.get("HOROVOD_ELASTIC") == "1"
        self._cover_parameters()

    @property
    def backward_passes_per_step(self) -> int:
        """How many backward passes are summed locally before a reduction."""
        return self._reducer.passes_per_round

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        self.set_backward_passes_per_step(passes)

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Change `backward_passes_per_step`, and restart the count."""
        _check_passes(passes)
        self._reducer.restart_count(passes)

    def synchronize(self) -> None:
        """Wait until every `.grad` holds the reduced gradient, as clipping and unscaling need.

        A trainable parameter that this rank did not use contributes zeros.
        """
        self._cover_parameters()
        self._reducer.finish_round()

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Tell `step`, inside this context, that `synchronize` has been called already."""
        previous, self._skips_synchronize = self._skips_synchronize, True
        try:
            yield
        finally:
            self._skips_synchronize = previous

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Wait for the reduced gradients, including those that `closure` computes, and step."""
        if self._reducer.is_reduced and not self._skips_synchronize:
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
                self.synchronize()
            return super().step(lambda: self._evaluate(closure), **kwargs)
        finally:
            self._reducer.is_reduced = False

    # The base class's step runs PyTorch's step hooks. Unmarked, this one would run them too.
    step.hooked = True  # type: ignore[attr-defined]

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Reset the gradients like the base class, including any that are being reduced."""
        self._cover_parameters()
        self._reducer.discard_round()
        super().zero_grad(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """Load the state like the base class, drop pending reductions, and restart the count."""
        self._reducer.discard_round()
        super().load_state_dict(*args, **kwargs)

    def _cover_parameters(self) -> None:
        """Catch up with parameters that were added or unfrozen."""
        names = name_parameters(self, self._parameter_names)
        self._parameter_names.update(names)
        if self._has_peers:
            self._reducer.cover(names)

    def _settle_gradients(self) -> None:
        # Even when told to skip, never step with a gradient that is being overwritten.
        if not self._skips_synchronize or self._reducer.is_reducing:
            self.synchronize()

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        loss = closure()
        self._settle_gradients()
        if self._has_peers and isinstance(self, torch.optim.LBFGS):
            # It decides by the loss how often to call the closure, and the ranks must agree.
            return allreduce(torch.as_tensor(loss).detach(), op=self.op)
        return loss


def _recast(optimizer: Optimizer) -> _DistributedOptimizer:
    """Share `optimizer`'s attributes with an instance of a new subclass.

    No constructor runs: it might need arguments that we cannot know, and would lose the state.
    """
    base = type(optimizer)
    bases = (_DistributedOptimizer,) if base is Optimizer else (_DistributedOptimizer, base)
    subclass = type(base.__name__, bases, {"__module__": __name__})
    distributed = cast(_DistributedOptimizer, object.__new__(subclass))
    vars(distributed).update(vars(optimizer))
    # A scheduler plants its own `step` on the instance, which would bypass the reduction.
    vars(distributed).pop("step", None)
    return distributed


def _check_passes(passes: int) -> None:
    if passes <= 0:
        raise ValueError(f"backward_passes_per_step must be at least 1, not {passes}")


def _check_predivide_factor(factor: float, op: int) -> None:
    if factor == 0 or not math.isfinite(factor):
        raise ValueError(f"gradient_predivide_factor must be finite and not zero, but is {factor}")
    if factor != 1.0 and op != Average:
        raise ValueError("gradient_predivide_factor works only with op=hvd.Average")
