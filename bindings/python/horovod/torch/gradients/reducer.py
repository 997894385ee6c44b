"""Decides when gradients are reduced, so that they are final when the last `backward` returns.

A rank starts a round at the end of a pass in which a gradient reaches `backward_passes_per_step`.
Otherwise it does so in `synchronize` or `step`, or when the other ranks wait for it while it is
blocked in another collective.

Usually a step has one round. If a rank may still run a pass over other parameters, or got the
result too late to clip it, `step` runs further rounds until all ranks have arrived there.

One round, which reduces all gradients that the ranks have computed since the last.

It has three parts: the buckets that backward has sent early, a header, and whatever the header
shows to be left. Every rank runs the same operations, since all decide by the header alone.

Groups the gradients that are sent while backward is still running.

The groups follow from the headers of earlier rounds, so they are the same on every rank.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from typing import Any, Callable, Iterator, Mapping, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from horovod.common.exceptions import HorovodInternalError, PermanentHorovodInternalError
from horovod.common.reduce_ops import Average, Sum
from horovod.common.steps import Agreement, OutOfStepError, Situation, StepProtocol
from horovod.torch.compiling import eager
from horovod.torch.gradients.edits import Edits
from horovod.torch.gradients.slot import (
    ABSENT,
    DENSE,
    EMPTY,
    Slot,
    are_all_zero,
    is_placeholder,
    layout_of,
)
from horovod.torch.gradients.transfer import DenseTransfer, Reduction, reduce_sparse
from horovod.torch.gradients.watcher import GradientWatcher, Overflows, intercept_clipping
from horovod.torch.internals import after_backward, count_accumulation_hooks, current_raw_stream

# By the id of the parameter, which its owner keeps alive.
_owners: weakref.WeakValueDictionary[int, GradientReducer] = weakref.WeakValueDictionary()
_in_round: weakref.WeakSet[GradientReducer] = weakref.WeakSet()
# A gradient's code in a header is its layout, and below that its place in the backward pass.
_ARRIVAL_BITS = 32
# A bucket is full at this size. Below it, starting an operation costs more than the overlap gains.
_BYTES_ON_CPU, _BYTES_ON_GPU = 256 << 10, 8 << 20
# A gradient leaves its bucket after so many rounds without it, since it holds up the others.
_PATIENCE = 8


class GradientReducer(GradientWatcher):
    """The gradients of `DistributedOptimizer`, and of `ShardedOptimizer` at stage 1."""

    def __init__(
        self, optimizer: Optimizer, names: dict[Tensor, str], reduction: Reduction, passes: int
    ) -> None:
        super().__init__(optimizer, names, reduction.process_set, passes)
        self.reduction = reduction
        # An optimizer whose step waits for all ranks must first know that all are taking it.
        self._is_step_collective = getattr(optimizer, "is_distributed", False)
        self._buckets = _Buckets([], may_send_early=False)
        self._owns_all = False
        self._pass_number = self._arrivals = 0
        self._has_marks = False  # Some slot may have something to forget.
        self._is_adding = self._is_last_pass = False
        self._round: _Round | None = None
        # A gradient that is on its way waits here while the same pass adds to its parameter again.
        self._set_aside: dict[Slot, Tensor | None] = {}
        self._repeats: dict[Slot, Tensor] = {}
        # An error in backward waits for the next step, where scripts expect it.
        self._error: Exception | None = None
        self._begin_step()

    @property
    def has_reduced(self) -> bool:
        """Whether the present step has had a round."""
        return self._flags is not None

    @property
    def is_reducing(self) -> bool:
        """Whether it has had one or begun one, even one that has failed."""
        return bool(self._flags or self._round or self._error or self._is_last_pass)

    def restart_count(self) -> None:
        """Reduce after `passes_per_step` more passes."""
        self._settle()
        super().restart_count()

    def synchronize(self, is_stepping: bool = False) -> None:
        """Return once `.grad` holds the reduced gradients of all ranks' passes."""
        self._prepare(keeps_gradients=True)
        must_meet = is_stepping and self._is_step_collective
        while self.has_peers and self._error is None:
            self._notice_edits()
            if self._is_final and not (must_meet and self._refusal is None):
                break
            self._start_round(Situation.WAITING, is_stepping=is_stepping)
            self._finish_round()
            if self._is_final or not (self._flags and (is_stepping or self._flags.may_go_on)):
                break
        self._raise_error()
        if self._refusal is not None:
            raise PermanentHorovodInternalError(self._refusal)

    def unscale(self, look: Callable[[], Overflows], zero: Tensor) -> Overflows:
        """Let GradScaler look at the reduced gradients, which are the same on all ranks."""
        self.synchronize()
        self.restart_count()  # If the step is skipped, a GAN's next pass still adds to these.
        return look()

    def discard(self) -> None:
        """Begin the step anew, since the gradients are about to be zeroed."""
        self._prepare(keeps_gradients=False)
        if not isinstance(self._error, (PermanentHorovodInternalError, NotImplementedError)):
            self._error = None  # This may be the recovery. If not, the next operation fails too.
        if self._has_new_pass and not self.has_reduced:
            self._count_drop()
        self._forget_gradients()

    def abandon(self) -> None:
        """As in the base class."""
        super().abandon()
        self._close_round()
        self._error, self._is_adding, self._is_last_pass = None, False, False
        self._forget_gradients()

    @contextlib.contextmanager
    def watch_clipping(self, slots: list[Slot]) -> Iterator[None]:
        """Note it if it changes gradients that the script has assigned, before their round."""
        assigned = [] if self.has_reduced else [s for s in slots if s.is_owned and not s.is_local]
        with self._edits.watch_clipping(assigned):
            yield

    # ---- Between passes ----

    def _on_shutdown(self) -> None:
        if self._round is not None or self._is_adding or self._is_last_pass:
            self.abandon()
            self._error = HorovodInternalError(
                "Horovod has been shut down since backward, so the gradients were not reduced"
            )

    def _begin_step(self) -> None:
        self._protocol.rounds = 0
        self._flags: _Flags | None = None  # Those of the step's last round.
        self._refusal: str | None = None  # Why these gradients must not be applied.
        self._is_final = self._has_new_pass = False
        self._edits = self._new_edits()

    def _new_edits(self) -> Edits:
        # A limit that binds on no rank does not bind on their average, but may on their sum.
        return Edits(counts_any_write=self.reduction.op != Average)

    def _forget_gradients(self) -> None:
        if self._has_marks:
            self._has_marks = False
            for slot in self.slots:
                slot.forget()
        self._begin_step()

    def _after_step(self) -> None:
        # A script may leave its gradients for the next step to add to. Averaging them again changes
        # nothing, but any other op must leave them out.
        if self.reduction.op == Average or not self.has_peers:
            self._forget_gradients()
            return
        for slot in self.slots:
            slot.passes, slot.is_local, slot.shared = 0, False, None
        self._begin_step()
        self._edits.watch_applied(self.slots)

    def _on_new_list(self, added: list[Slot]) -> None:
        # A second part of a gradient can be added only to a sum.
        self._buckets = _Buckets(self.slots, may_send_early=self.reduction.op in (Average, Sum))
        self._owns_all = False
        if added and self.has_peers:
            self._take_over(added, keeps_gradients=False)
            self._is_final = False

    def _prepare(self, keeps_gradients: bool) -> None:
        if self._leave_pass():
            self._note_end_of_pass()
        self._settle()
        self.enter()
        if self.has_peers and not self._owns_all:
            self._take_over([slot for slot in self.slots if not slot.is_owned], keeps_gradients)
            self._owns_all = True

    def _settle(self) -> None:
        """Run the round that a pass has made due, even one that an exception has ended."""
        self._heed_shutdown()
        if self._round is None and (self._is_adding or self._is_last_pass):
            self._start_round(Situation.PASSING, self._lacks_passes())
        if self._round is not None:
            self._finish_round()

    def _take_over(self, slots: list[Slot], keeps_gradients: bool) -> None:
        for slot in slots:
            key = id(slot.parameter)
            owner = _owners.get(key)
            if owner is not None and owner is not self and key in owner._slot_of:
                if keeps_gradients and Sum in (self.reduction.op, owner.reduction.op):
                    raise ValueError(
                        f"The gradient of '{slot.name}' would be summed twice, by two optimizers. "
                        "Call zero_grad() on the one that is to step, before backward"
                    )
                if keeps_gradients:
                    owner._edits.look()
                    self._edits.local = self._edits.local or owner._edits.local
                owner._slot_of[key].is_owned = owner._owns_all = False
                owner._slot_of[key].forget()
            _owners[key], slot.is_owned = self, True
            self._is_final &= not keeps_gradients

    def _notice_edits(self) -> None:
        """See what the script has zeroed or edited, by whatever means."""
        is_untouched, has_zeroed_local = self._edits.is_untouched(), self._edits.look()
        if self.has_reduced:
            owned = (slot.parameter.grad for slot in self._by_size if slot.is_owned)
            if not is_untouched and are_all_zero(owned):
                self._forget_gradients()
        elif has_zeroed_local and not any(slot.is_local for slot in self.slots):
            self._count_drop()
            self._begin_step()

    def _raise_error(self) -> None:
        if self._error is not None:
            error, self._error = self._error, None
            raise error

    # ---- In backward ----

    def _begin_pass(self, first: Slot) -> None:
        self._settle()
        self.cover()
        self._raise_error()
        self._notice_edits()
        self._pass_number += 1
        self._arrivals = 0
        for bucket in self._buckets.all:
            bucket.missing = len(bucket.slots)

    def _before_adding_to_reduced(self, slot: Slot) -> None:
        gradient = slot.parameter.grad
        if slot.is_sent:
            if slot not in self._set_aside:
                self._set_aside[slot], slot.parameter.grad = gradient, None
        elif not slot.is_local:
            if gradient is None or are_all_zero([gradient]):
                slot.forget()
            else:
                slot.shared = gradient.detach().clone()

    def _on_gradient(self, slot: Slot) -> None:
        if (device := slot.parameter.get_device()) >= 0:
            slot.stream = device, current_raw_stream(device)
        if slot.last_pass == self._pass_number or not slot.is_owned:
            return
        self._arrivals += 1
        slot.last_pass, slot.arrival, slot.is_local = self._pass_number, self._arrivals, True
        slot.passes += 1
        self._is_adding = self._has_marks = True
        if slot.passes < self.passes_per_step:
            return
        if slot.passes > self.passes_per_step:
            raise AssertionError(
                f"The gradient of '{slot.name}' was computed more than backward_passes_per_step "
                f"times ({self.passes_per_step}) before step(). Raise backward_passes_per_step, "
                "or drop the earlier ones with optimizer.zero_grad()"
            )
        self._is_last_pass = True
        if (bucket := slot.bucket) is not None:
            bucket.missing -= 1
            # A hook of the script's own may be about to change this gradient.
            if bucket.missing == 0 and count_accumulation_hooks(slot.parameter) <= 1:
                bucket.send(self._protocol.name, self.reduction, is_complete=True)

    def _end_pass(self) -> None:
        if not self._arrivals:  # The script may assign what `torch.autograd.grad` returns.
            intercept_clipping()
        self._note_end_of_pass()
        if self._is_last_pass:
            # First the pass ends for its other optimizers too, so that they can serve demands.
            after_backward(self._reduce_after_pass)
        elif local := [slot for slot in self.slots if slot.is_local]:
            self._edits.watch_local(local)

    def _reduce_after_pass(self) -> None:
        self._settle()
        # Other ranks may raise it at once, so this one must not wait for them in a collective.
        if isinstance(self._error, OutOfStepError):
            self._raise_error()

    def _note_end_of_pass(self) -> None:
        if self._is_adding:
            self._is_adding, self._is_final, self._has_new_pass = False, False, True

    def _lacks_passes(self) -> bool:
        limit = self.passes_per_step
        return any(each.parameter.requires_grad for each in self.slots if each.passes < limit)

    # ---- Rounds ----

    def _serve(self) -> None:
        if self._round is None and (self._is_adding or self._is_last_pass):
            self._start_round(Situation.PASSING, self._lacks_passes())
        elif self._round is None:
            self.cover()
            self._notice_edits()
            self._start_round(Situation.BLOCKED, may_go_on=True)
        # All ranks finish their rounds in one order, or each could wait for the rest of another.
        names = {
            each: each._round.header.name
            for each in _in_round
            if each._round is not None and each._round.thread == threading.get_ident()
        }
        for reducer in sorted(names, key=names.__getitem__):
            reducer._finish_round()
        if isinstance(self._error, OutOfStepError):
            self._raise_error()

    def _start_round(
        self, situation: Situation, may_go_on: bool = False, is_stepping: bool = False
    ) -> None:
        for slot, first in self._set_aside.items():
            if slot.parameter.grad is not None:
                self._repeats[slot] = slot.parameter.grad
            slot.parameter.grad = first
        self._set_aside = {}
        edits = self._edits
        sent = (bucket.transfer for bucket in self._buckets.all if bucket.transfer is not None)
        edits.local = next((s for each in sent for s in each.find_edited()), edits.find_local())
        if not self._buckets.has_agreed:
            self._describe()  # The model may have been moved since the optimizer was wrapped.
        flags = _Flags(
            may_go_on=may_go_on,
            is_blocked=situation is Situation.BLOCKED,
            is_stepping=is_stepping,
            is_not_stepping=not is_stepping,
            has_gradients=self._has_new_pass or self.has_reduced,
            has_news=self._has_new_pass or bool(self._flags and self._flags.is_mixed),
            has_repeats=self._repeats,
            was_interrupted=self._is_adding,
            edited_local=edits.local,
            edited_reduced=edits.has_edited_reduced,
            kept_reduced=self.has_reduced and not edits.has_edited_reduced,
        )
        if not flags.has_gradients:  # The script may have assigned them, as from `torch.func`.
            intercept_clipping()
        self._is_adding = self._is_last_pass = self._has_new_pass = False
        self._round = _Round(self._protocol, self._buckets, flags, situation)
        self._has_marks = True
        _in_round.add(self)

    def _finish_round(self) -> None:
        """If a wait is interrupted, the round stays open for the next call."""
        while (own := self._round) is not None and not own.is_busy:
            own.thread = threading.get_ident()
            with contextlib.suppress(HorovodInternalError):
                self._protocol.wait(own.header.handle)
            if self._round is not own:  # Serving a demand has finished this very round.
                continue
            own.is_busy = True
            try:
                self._end_round(own, *own.conclude(self.reduction, self._edits.local))
            except (HorovodInternalError, NotImplementedError) as error:
                self._close_round()
                self._forget_gradients()
                self._error = error
            finally:
                own.is_busy = False

    def _end_round(self, own: _Round, flags: _Flags, refusal: str | None) -> None:
        repeats = self._repeats
        self._buckets.end_round(were_repeats=bool(self._flags and self._flags.has_repeats))
        self._close_round()
        self._flags, self._refusal, self._edits = flags, self._refusal or refusal, self._new_edits()
        has_more = flags.may_go_on or flags.has_repeats or flags.is_mixed
        self._is_final = refusal is not None or not has_more
        if self._is_final:
            self._edits.watch_final(self._by_size)
            self._compare_replicas()
        elif flags.has_repeats:
            for slot, repeat in repeats.items():
                slot.add_local(repeat)
            self._start_round(own.situation, own.own_flags.may_go_on, own.own_flags.is_stepping)
        else:
            self._edits.watch_reduced(self.slots, has_values=flags.is_mixed)

    def _close_round(self) -> None:
        self._round, self._set_aside, self._repeats = None, {}, {}
        self._buckets.forget_transfers()
        _in_round.discard(self)


class _Flags(NamedTuple):
    """A rank gives a truth value for each, and gets back a list: empty, or a rank that set it."""

    may_go_on: Any  # Further passes may follow in this step.
    is_blocked: Any  # The rank takes part from inside another collective.
    is_stepping: Any  # It is in `step`, so its script cannot edit the result any more.
    is_not_stepping: Any
    has_gradients: Any  # It has had a pass or a round in this step.
    has_news: Any  # It has had a pass since the last round, or that one was mixed.
    has_repeats: Any  # A pass added to a gradient that it had sent already.
    was_interrupted: Any
    edited_local: Any
    edited_reduced: Any
    kept_reduced: Any

    @property
    def is_mixed(self) -> bool:
        """Whether some ranks get the result too late to edit it as the others may."""
        return bool(self.is_blocked or (self.is_stepping and self.is_not_stepping))

    def find_refusal(self, own_edit: Slot | None) -> str | None:
        """Return why a step with these gradients would not be that of one process."""
        remedy = "Call optimizer.synchronize() on all ranks before you change gradients"
        if self.was_interrupted:
            return (
                f"A backward pass on rank {self.was_interrupted[0]} ended with an exception, so "
                "its gradients are incomplete. Call optimizer.zero_grad() on all ranks"
            )
        if self.edited_local:
            which = f"of '{own_edit.name}'" if own_edit else f"on rank {self.edited_local[0]}"
            return (
                f"The gradient {which} was changed before it had been reduced, as by clipping "
                f"after fewer passes than backward_passes_per_step, or after assigning it. {remedy}"
            )
        if self.edited_reduced and self.kept_reduced and self.has_news:
            return (
                f"Rank {self.edited_reduced[0]} has changed the reduced gradients and rank "
                f"{self.kept_reduced[0]} has not, as when one rank clips without a backward pass "
                f"of its own. {remedy}"
            )
        return None


class _Round:
    """Making one sends the header."""

    def __init__(
        self, protocol: StepProtocol, buckets: _Buckets, flags: _Flags, situation: Situation
    ) -> None:
        self.own_flags, self.situation = flags, situation
        self.thread = threading.get_ident()
        self.is_busy = False  # A call further up the stack is in `conclude`.
        self._protocol, self._buckets = protocol, buckets
        self._agreement: Agreement | None = None
        self._rest: DenseTransfer | None = None
        self._has_sent_all = buckets.have_sent_all()
        if self._has_sent_all:
            codes = [DENSE << _ARRIVAL_BITS] * len(buckets.slots)
        else:
            codes = [_code_of(slot, flags.has_gradients) for slot in buckets.slots]
        codes += [bucket.transfer is not None for bucket in buckets.all]
        self.header = protocol.send(flags, codes, situation)

    def conclude(self, reduction: Reduction, own_edit: Slot | None) -> tuple[_Flags, str | None]:
        """Leave the results in `.grad`, unless there is a refusal. It can be called again.

        Returns:
            The flags of all ranks, and that refusal.
        """
        try:
            agreement = self._agreement = self._agreement or self._protocol.receive(self.header)
            flags = _Flags(*agreement.flags)
            self._buckets.agree(agreement, self.header.name, reduction)
            if agreement.error is not None:
                raise agreement.error
            refusal = flags.find_refusal(own_edit)
            layouts = {}
            if refusal is None and not self._has_sent_all:
                codes = dict(zip(self._buckets.slots, agreement.codes))
                layouts = self._send_rest(codes, flags, reduction)
            for transfer in self._transfers():
                transfer.wait()
            for transfer in self._transfers() if refusal is None else ():
                transfer.store(layouts)
        except (HorovodInternalError, NotImplementedError) as error:
            # If the ranks' parameters differ, not every transfer has a partner.
            if self._agreement or not isinstance(error, PermanentHorovodInternalError):
                for transfer in self._transfers():
                    with contextlib.suppress(HorovodInternalError):
                        transfer.wait()
            raise
        return flags, refusal

    def _send_rest(
        self, codes: dict[Slot, int], flags: _Flags, reduction: Reduction
    ) -> dict[Slot, int]:
        """Return the layouts that are not DENSE."""
        if not flags.has_gradients:  # So the script has written them, perhaps through `.data`.
            for slot in codes:
                slot.is_local |= slot.is_reduced
                slot.is_reduced, slot.shared = False, None
        least_dense, name = DENSE << _ARRIVAL_BITS, self.header.name
        layouts = {
            slot: code >> _ARRIVAL_BITS for slot, code in codes.items() if code < least_dense
        }
        sparse = {
            slot: layout
            for slot, layout in layouts.items()
            if layout != ABSENT and not slot.is_sent
            if layout == EMPTY or not reduction.sparse_as_dense
        }
        arrivals = {
            slot: code % (1 << _ARRIVAL_BITS)
            for slot, code in codes.items()
            if code >> _ARRIVAL_BITS and not slot.is_sent and slot not in sparse
        }
        if arrivals:
            self._rest = DenseTransfer(list(arrivals), f"{name}, rest", reduction)
            self._buckets.note_late(arrivals)
        for slot, layout in sparse.items():
            reduce_sparse(slot, layout, f"{name}, {slot.name}", reduction)
        return layouts

    def _transfers(self) -> list[DenseTransfer]:
        transfers = *(bucket.transfer for bucket in self._buckets.all), self._rest
        return [each for each in transfers if each is not None]


def _code_of(slot: Slot, has_gradients: bool) -> int:
    gradient = slot.parameter.grad
    if not slot.is_local:
        if gradient is None or not slot.is_owned or is_placeholder(gradient):
            return ABSENT
        if not slot.is_reduced:  # The script has put it there, or left it there.
            slot.is_local = True
        elif has_gradients:
            return ABSENT
    return layout_of(gradient) << _ARRIVAL_BITS | slot.arrival


class _Bucket:
    """Is sent once all its gradients are complete."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.slots: list[Slot] = []
        self.missing = 0
        self.transfer: DenseTransfer | None = None

    @eager
    def send(self, name: str, reduction: Reduction, is_complete: bool = False) -> None:
        """Start reducing the gradients, with zeros for those that this rank does not have."""
        name = f"{name}, bucket {self.number}"
        self.transfer = DenseTransfer(self.slots, name, reduction, is_complete)


class _Buckets:
    """The buckets of one list of parameters. There are none before its first round."""

    def __init__(self, slots: list[Slot], may_send_early: bool) -> None:
        self.slots = slots
        self.all: list[_Bucket] = []
        self.has_agreed = False
        self._excluded = set() if may_send_early else set(slots)
        self._late: Mapping[Slot, int] = {}
        self._rounds = 0
        self._last_seen: dict[Slot, int] = {}
        self._arrivals: dict[Slot, int] = {}
        for slot in slots:
            slot.bucket = None

    def agree(self, agreement: Agreement, name: str, reduction: Reduction) -> None:
        """Send each bucket that another rank has sent."""
        if not self.has_agreed:
            self.has_agreed = True
            for slot in self.slots:
                slot.choose_memory_format(agreement.has_same_layout)
        for bucket, was_sent in zip(self.all, agreement.codes[len(self.slots) :]):
            if was_sent and bucket.transfer is None:
                bucket.send(name, reduction)

    def have_sent_all(self) -> bool:
        """Return whether every slot has been sent as a dense gradient that lies in `.grad`."""
        sent = (each for each in self.all if each.transfer is not None and each.transfer.is_plain)
        return sum(len(each.slots) for each in sent) == len(self.slots)

    def note_late(self, arrivals: Mapping[Slot, int]) -> None:
        """Note the gradients of this round that no bucket has sent, and their order in backward."""
        self._late = arrivals

    def end_round(self, were_repeats: bool) -> None:
        """Learn from it. `were_repeats` says that one pass had added twice to all its gradients."""
        late, self._late = self._late, {}
        if late:
            self._rounds += 1
            sent = (slot for bucket in self.all if bucket.transfer for slot in bucket.slots)
            self._last_seen.update(dict.fromkeys((*sent, *late), self._rounds))
            self._arrivals.update(late)
            self._excluded.update(late if were_repeats else ())
            recent = {slot for slot, at in self._last_seen.items() if at > self._rounds - _PATIENCE}
            if recent - self._excluded != {slot for each in self.all for slot in each.slots}:
                self._fill(recent - self._excluded)
        self.forget_transfers()

    def forget_transfers(self) -> None:
        """Have nothing on its way."""
        self._late = {}
        for bucket in self.all:
            bucket.transfer = None
        for slot in self.slots:
            slot.is_sent = False

    def _fill(self, members: set[Slot]) -> None:
        self.all, room, device = [], 0, None
        for slot in self.slots:
            slot.bucket = None
        for slot in sorted(members, key=lambda slot: (self._arrivals[slot], slot.name)):
            parameter = slot.parameter
            if room <= 0 or parameter.device != device:
                self.all.append(_Bucket(len(self.all)))
                room = _BYTES_ON_CPU if parameter.is_cpu else _BYTES_ON_GPU
                device = parameter.device
            slot.bucket = self.all[-1]
            slot.bucket.slots.append(slot)
            room -= parameter.numel() * parameter.element_size()
