"""Decides when gradients are reduced, so that most are while backward is still running.

Work goes in rounds, one for each optimizer step. In a round every rank reduces every trainable
parameter at most once: during backward, once its gradient is complete, or else when the round
is finished. So ranks may use different parameters, and in any order.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from typing import Mapping, Sequence

from torch import Tensor

from horovod.common.exceptions import HorovodInternalError
from horovod.common.reduce_ops import Sum
from horovod.torch.gradients.entry import Entry
from horovod.torch.gradients.exchange import Exchange, Reduction
from horovod.torch.gradients.guard import GradientGuard
from horovod.torch.gradients.hooks import GradientHook, after_backward
from horovod.torch.streams import Origin

# Gradients on the CPU set out once they have as many elements together, or as backward ends.
# A layer's work pushes our code out of the caches, so one go is several times cheaper than many.
_WORTH_STARTING = 2**16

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
        self._entries: dict[int, Entry] = {}  # By the id of the parameter.
        for group in groups:
            members = [self._entry_of(member) for member in group]
            for member in members:
                member.group = members
        self._names: Mapping[Tensor, str] = {}
        self._covered: list[Entry] = []
        self._by_name: list[Entry] = []
        self._waiting: list[Entry] = []
        self._waiting_elements = 0
        self._hook_lock = threading.RLock()
        self._exchange: Exchange | None = None
        self._has_news = False
        self._guard = GradientGuard(self.finish_round)
        weakref.finalize(self, _remove_hooks, self._entries)

    @property
    def is_reducing(self) -> bool:
        """Whether a round is open, so that the library may be writing to some gradient."""
        return self._exchange is not None

    def cover(self, names: Mapping[Tensor, str], keeps_gradients: bool) -> None:
        """Reduce these parameters from now on, whenever they are trainable.

        It is quickest when given the same `names` again, which must not have changed.
        """
        if names is not self._names:
            for entry in self._covered:
                entry.is_covered = False
            self._names, self._covered = names, [self._entry_of(each) for each in names]
            for entry, name in zip(self._covered, names.values()):
                entry.name, entry.is_covered = name, True
            self._by_name = sorted(self._covered, key=lambda entry: entry.name)
        for entry in self._covered:
            if not entry.is_owned:
                self._take_over(entry, keeps_gradients)
            if entry.hook is None and entry.parameter.requires_grad:
                entry.hook = GradientHook(entry.parameter, self, GradientReducer._on_gradient)

    def restart_count(self, passes_per_round: int) -> None:
        """Start each reduction after this many more backward passes."""
        self.passes_per_round = passes_per_round
        self._clear_passes()

    def finish_round(self) -> None:
        """Start the reductions that backward has not, wait for all, and store them in `.grad`."""
        # Without any gradient, the module's zero_grad has begun another round.
        if self.is_reduced and any(parameter.grad is not None for parameter in self._names):
            return
        exchange = self._open()
        self.is_reduced = self._guard.is_armed = False
        try:
            exchange.finish(self._covered, self._by_name)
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
        self._clear_passes()
        self.is_reduced = False
        self.release_parameters()

    def abandon_round(self) -> None:
        """Begin anew without a word to the other ranks. Only a shutdown ends what has started."""
        self._close()
        self.discard_round()

    def release_parameters(self) -> None:
        """Stop watching `.grad`, once the round is finished."""
        self._guard.lower()

    def _entry_of(self, parameter: Tensor) -> Entry:
        if id(parameter) not in self._entries:
            self._entries[id(parameter)] = Entry(parameter)
        return self._entries[id(parameter)]

    def _take_over(self, entry: Entry, keeps_gradients: bool) -> None:
        key = id(entry.parameter)
        owner = _owners.get(key)
        if owner is not None:
            if keeps_gradients and Sum in (self.reduction.op, owner.reduction.op):
                raise ValueError(
                    f"The gradient of '{entry.name}' would be summed twice, by two optimizers. "
                    "Call zero_grad() on the one that is to step, before backward"
                )
            if keeps_gradients and owner.is_reducing:
                owner.finish_round()
            owner.discard_round()
            owner._entries[key].is_owned = False
        _owners[key] = self
        entry.is_owned = True
        if self._expects_sparse:
            entry.sparse_dims = 1

    def _on_gradient(self, key: int) -> None:
        entry = self._entries[key]
        with self._hook_lock:  # Autograd has a thread for each device.
            self.is_reduced = False
            if not (entry.is_covered and entry.is_owned):
                return
            if entry.is_complete:
                raise AssertionError(
                    f"The gradient of '{entry.name}' was computed more than "
                    f"backward_passes_per_step times ({self.passes_per_round}) before step(). "
                    "Raise backward_passes_per_step, or drop the earlier ones with "
                    "optimizer.zero_grad()"
                )
            entry.passes += 1
            if entry.passes >= self.passes_per_round:
                self._on_complete(entry)

    def _on_complete(self, entry: Entry) -> None:
        entry.is_complete = self._has_news = True
        # Each time, since a pass that raises never runs its callbacks.
        after_backward(self._end_pass)
        exchange = self._open()
        is_on_cpu = entry.parameter.is_cpu
        if entry.group:
            entry.origin = None if is_on_cpu else Origin(entry.parameter)
            _start_group(exchange, entry.group)
        elif is_on_cpu:
            self._waiting.append(entry)
            self._waiting_elements += entry.parameter.numel()
            if self._waiting_elements >= _WORTH_STARTING:
                self._start_waiting(exchange)
        else:
            exchange.start_if_dense(entry)

    def _start_waiting(self, exchange: Exchange) -> None:
        waiting, self._waiting, self._waiting_elements = self._waiting, [], 0
        for entry in waiting:
            exchange.start_if_dense(entry)

    def _end_pass(self) -> None:
        if not self._has_news or self._exchange is None:
            return
        with self._hook_lock:  # A checkpoint's pass ends while another device's goes on.
            self._has_news = False
            self._start_waiting(self._exchange)
            # When no further pass can change it, the census travels with the last gradients.
            if all(entry.is_complete for entry in self._covered):
                self._exchange.start_census(self._by_name)
            self._guard.raise_over(self._names)

    def _clear_passes(self) -> None:
        for entry in self._entries.values():
            entry.passes = 0

    def _open(self) -> Exchange:
        if self._exchange is None:
            self._exchange = Exchange(self.reduction)
        return self._exchange

    def _close(self) -> None:
        self._open().close()
        self._exchange = None
        self._waiting, self._waiting_elements = [], 0
        for entry in self._entries.values():
            entry.passes, entry.is_complete, entry.origin = 0, False, None


def _start_group(exchange: Exchange, group: Sequence[Entry]) -> None:
    # Each member keeps an operation of its own, and the library fuses them. So it does not matter
    # if the group is complete on some ranks only.
    if any(not member.is_complete and member.parameter.requires_grad for member in group):
        return
    for member in group:
        if member.is_complete:
            # The group sets out from the hook of its last member, where other streams are current.
            origin, member.origin, gradient = member.origin, None, member.parameter.grad
            if origin is not None and gradient is not None:
                origin.hand_over(gradient._values() if gradient.is_sparse else gradient)
            exchange.start_if_dense(member)


def _remove_hooks(entries: Mapping[int, Entry]) -> None:
    for entry in entries.values():
        if entry.hook is not None:
            entry.hook.handle.remove()
        entry.group = ()  # A cycle would keep the parameters until the next collection.
