"""Decides when gradients are reduced, so that most are while backward is still running.

Work goes in rounds, one for each optimizer step. In a round every rank reduces every trainable
parameter at most once: from a hook, when its gradient is complete, or else when the round is
finished. So ranks may use different parameters, and in any order.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import Counter
from typing import Mapping, Sequence

from torch import Tensor

from horovod.common.exceptions import HorovodInternalError
from horovod.common.reduce_ops import Sum
from horovod.torch.gradients.exchange import Exchange, Reduction
from horovod.torch.gradients.guard import GradientGuard
from horovod.torch.gradients.hooks import GradientHook, after_backward
from horovod.torch.streams import Origin

# Of several optimizers with one parameter, only the one last used may write to its gradient.
# The key is the id of the parameter, which its owner keeps alive.
_owners: weakref.WeakValueDictionary[int, GradientReducer] = weakref.WeakValueDictionary()


class GradientReducer:
    """The rounds of one optimizer. Its hooks go away with it."""

    def __init__(
        self,
        reduction: Reduction,
        passes_per_round: int,
        groups: Sequence[Sequence[Tensor]],
        expects_sparse: bool,
    ) -> None:
        self.reduction = reduction
        self.passes_per_round = passes_per_round
        self.groups = groups
        # Whether a round was finished, and no gradient has been computed or consumed since.
        self.is_reduced = False
        self._expects_sparse = expects_sparse
        self._group_of = {member: group for group in groups for member in group}
        self._names: dict[Tensor, str] = {}
        self._sparse_dims: dict[Tensor, int] = {}
        self._passes: Counter[Tensor] = Counter()
        self._complete: set[Tensor] = set()
        self._origins: dict[Tensor, Origin] = {}
        self._hook_lock = threading.RLock()
        self._exchange: Exchange | None = None
        self._has_news = False
        self._guard = GradientGuard(self.finish_round)
        self._hooks: dict[Tensor, GradientHook] = {}
        weakref.finalize(self, _remove_all, self._hooks)

    @property
    def is_reducing(self) -> bool:
        """Whether a round is open, so that the library may be writing to some gradient."""
        return self._exchange is not None

    def cover(self, names: Mapping[Tensor, str], keeps_gradients: bool) -> None:
        """Reduce these parameters from now on, whenever they are trainable."""
        for parameter, name in names.items():
            if _owners.get(id(parameter)) is not self:
                self._take_over(parameter, name, keeps_gradients)
            if parameter.requires_grad and parameter not in self._hooks:
                self._hooks[parameter] = GradientHook(parameter, self._on_gradient)
        self._names = dict(names)

    def restart_count(self, passes_per_round: int) -> None:
        """Start each reduction after this many more backward passes."""
        self.passes_per_round = passes_per_round
        self._passes.clear()

    def finish_round(self) -> None:
        """Start the reductions that backward has not, wait for all, and store them in `.grad`."""
        # Without any gradient, the module's zero_grad has begun another round.
        if self.is_reduced and any(parameter.grad is not None for parameter in self._names):
            return
        exchange = self._open()
        self.is_reduced = self._guard.is_armed = False
        try:
            exchange.finish(self._names, self._due(), self._sparse_dims)
        except HorovodInternalError:
            self._close()
            raise
        except NotImplementedError:  # Every rank is refused at the same point.
            exchange.await_transfers()
            self._close()
            raise
        except BaseException:  # An interrupt leaves the round open.
            self._guard.raise_over(self._names)
            raise
        self._close()
        self.is_reduced = True

    def discard_round(self) -> None:
        """Begin anew. The gradients hold no meaningful values, but nothing writes to them."""
        if self.is_reducing:
            # An operation cannot be withdrawn, and other ranks may have started different ones.
            # If the job has failed, the next operation will say so; this may be the recovery.
            with contextlib.suppress(HorovodInternalError, NotImplementedError):
                self.finish_round()
        self._passes.clear()
        self.is_reduced = False
        self.release_parameters()

    def abandon_round(self) -> None:
        """Begin anew without a word to the other ranks. Only a shutdown ends what has started."""
        self._close()
        self.discard_round()

    def release_parameters(self) -> None:
        """Stop watching `.grad`, once the round is finished."""
        self._guard.lower()

    def _take_over(self, parameter: Tensor, name: str, keeps_gradients: bool) -> None:
        owner = _owners.get(id(parameter))
        if owner is not None:
            if keeps_gradients and Sum in (self.reduction.op, owner.reduction.op):
                raise ValueError(
                    f"The gradient of '{name}' would be summed twice, by two optimizers. "
                    "Call zero_grad() on the one that is to step, before backward"
                )
            if keeps_gradients and owner.is_reducing:
                owner.finish_round()
            owner.discard_round()
        _owners[id(parameter)] = self
        if self._expects_sparse:
            self._sparse_dims[parameter] = 1

    def _on_gradient(self, parameter: Tensor) -> None:
        with self._hook_lock:  # Autograd has a thread for each device.
            self._count_pass(parameter)

    def _count_pass(self, parameter: Tensor) -> None:
        self.is_reduced = False
        if parameter not in self._names or _owners.get(id(parameter)) is not self:
            return
        if parameter in self._complete:
            raise AssertionError(
                f"The gradient of '{self._names[parameter]}' was computed more than "
                f"backward_passes_per_step times ({self.passes_per_round}) before step(). Raise "
                "backward_passes_per_step, or drop the earlier ones with optimizer.zero_grad()"
            )
        self._passes[parameter] += 1
        if self._passes[parameter] >= self.passes_per_round:
            self._complete.add(parameter)
            if parameter in self._group_of and not parameter.is_cpu:
                self._origins[parameter] = Origin(parameter)
            self._has_news = True
            # Each time, since a pass that raises never runs its callbacks.
            after_backward(self._end_pass)
            self._start_group(self._group_of.get(parameter, (parameter,)))

    def _start_group(self, group: Sequence[Tensor]) -> None:
        # Each member keeps an operation of its own, and the library fuses them. So it does not
        # matter if the group is complete on some ranks only.
        exchange = self._open()
        if all(member in self._complete or not member.requires_grad for member in group):
            for member in group:
                if member in self._complete:
                    self._catch_up_with(member)
                    exchange.start_if_dense(member, self._names[member])

    def _catch_up_with(self, member: Tensor) -> None:
        # A group sets out from the hook of its last member, where other streams may be current.
        origin, gradient = self._origins.pop(member, None), member.grad
        if origin is not None and gradient is not None:
            origin.hand_over(gradient._values() if gradient.is_sparse else gradient)

    def _end_pass(self) -> None:
        if not self._has_news or self._exchange is None:
            return
        self._has_news = False
        # When no further pass can change it, the census travels with the last gradients.
        if len(self._complete) == len(self._names):
            self._exchange.start_census(self._names, self._complete)
        self._guard.raise_over(self._names)

    def _due(self) -> set[Tensor]:
        trainable = {parameter for parameter in self._names if parameter.requires_grad}
        return trainable.union(self._passes, self._complete)

    def _open(self) -> Exchange:
        if self._exchange is None:
            self._exchange = Exchange(self.reduction)
        return self._exchange

    def _close(self) -> None:
        self._open().close()
        self._exchange = None
        self._passes.clear()
        self._complete.clear()
        self._origins.clear()


def _remove_all(hooks: dict[Tensor, GradientHook]) -> None:
    for hook in hooks.values():
        hook.handle.remove()
