"""Decides when gradients are reduced, so that they are final when the last `backward` returns.

A *round* reduces all gradients that the ranks have computed since the previous round. It has three
parts: the buckets that were sent during backward, a header (see `horovod.common.steps`), and the
gradients that the header shows to be left. All ranks decide by the header alone, so they run the
same operations.

A rank starts a round at the end of the pass in which a gradient reaches `backward_passes_per_step`.
Otherwise it starts one in `synchronize` or `step`, or on demand: when the other ranks wait for it
while it is blocked in another collective.

Usually a step has one round. If a rank may still run a pass over other parameters, or got the
result too late to clip it, `step` runs further rounds until all ranks have reached `step`.

On a GPU, `backward` returns once its stream waits for the results. The host waits for them only in
`synchronize` or `step`, so that no weight changes after a failure.

The buckets are derived from the headers of earlier rounds, so they are the same on every rank.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from operator import attrgetter
from typing import Any, Callable, Iterator, Mapping, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from horovod import _native
from horovod.common.exceptions import HorovodInternalError, PermanentHorovodInternalError
from horovod.common.reduce_ops import Average, Sum
from horovod.common.steps import Agreement, OutOfStepError, Situation, StepProtocol
from horovod.torch.compiling import eager
from horovod.torch.gradients.edits import Edits
from horovod.torch.gradients.record import (
    ABSENT,
    DENSE,
    EMPTY,
    GradientRecord,
    are_all_zero,
    is_placeholder,
    layout_of,
)
from horovod.torch.gradients.transfer import (
    SHUT_DOWN,
    DenseTransfer,
    QueuedOnGpus,
    Reduction,
    reduce_sparse,
)
from horovod.torch.gradients.watcher import GradientWatcher, Overflows, intercept_clipping
from horovod.torch.internals import after_backward, count_accumulation_hooks, current_raw_stream

# The reducer that owns each parameter, by the parameter's id. The owner keeps the parameter alive.
_owners: weakref.WeakValueDictionary[int, GradientReducer] = weakref.WeakValueDictionary()
_in_round: weakref.WeakSet[GradientReducer] = weakref.WeakSet()
_transfer_of = attrgetter("transfer")
# A gradient's code in a header has its layout in the high bits, and its position in the backward
# pass in the low bits.
_ARRIVAL_BITS = 32
# The size of a bucket. For smaller ones, starting an operation costs more than the overlap gains.
_BYTES_ON_CPU, _BYTES_ON_GPU = 256 << 10, 24 << 20
# A parameter is removed from its bucket after this many rounds without a gradient, since it delays
# the rest of the bucket.
_MAX_ABSENT_ROUNDS = 8
_POLL_SECONDS = 0.001
_IGNORING_FAILURE = contextlib.suppress(HorovodInternalError)


class GradientReducer(GradientWatcher):
    """Reduces the gradients of `DistributedOptimizer`, and of `ShardedOptimizer` at stage 1."""

    def __init__(
        self, optimizer: Optimizer, names: dict[Tensor, str], reduction: Reduction, passes: int
    ) -> None:
        super().__init__(optimizer, names, reduction.process_set, passes)
        self.reduction = reduction
        # If the optimizer's `step` is itself a collective, first make sure that all ranks call it.
        self._is_step_collective = getattr(optimizer, "is_distributed", False)
        self._buckets = _Buckets([], may_send_early=False)
        self._owns_all = False
        self._pass_number = self._arrivals = 0
        self._has_marks = False  # Whether any record may need a reset.
        self._is_adding = self._is_last_pass = False
        self._round: _Round | None = None
        # If one pass accumulates into a parameter twice, the first gradient, which is in flight, is
        # moved here.
        self._set_aside: dict[GradientRecord, Tensor | None] = {}
        self._repeats: dict[GradientRecord, Tensor] = {}
        # An error from a reduction in backward is raised by the next step, where scripts expect it.
        self._error: Exception | None = None
        self._queued = QueuedOnGpus(self._protocol)
        self._begin_step()

    @property
    def has_reduced(self) -> bool:
        """Whether the current step has finished a round."""
        return self._flags is not None

    @property
    def is_reducing(self) -> bool:
        """Whether the current step has started a round or needs one, even if that has failed."""
        return bool(self._flags or self._round or self._error or self._is_last_pass)

    def restart_count(self) -> None:
        """Reduce again after `passes_per_step` more passes."""
        self._finish_due_round()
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
        if (failure := self._queued.wait()) is not None:
            self._forget_gradients()
            self._error = self._error or failure
        self._raise_error()
        if self._refusal is not None:
            raise PermanentHorovodInternalError(self._refusal)

    def unscale(self, look: Callable[[], Overflows], zero: Tensor) -> Overflows:
        """Let GradScaler check the reduced gradients, which are the same on all ranks."""
        self.synchronize()
        # If the step is skipped, a GAN's next pass still adds to these gradients.
        self.restart_count()
        return look()

    def discard(self) -> None:
        """Restart the step, since the gradients are about to be zeroed."""
        self._prepare(keeps_gradients=False)
        if not isinstance(self._error, (PermanentHorovodInternalError, NotImplementedError)):
            # The script may be recovering. If not, the next operation fails too.
            self._error = None
        if self._has_new_pass and not self.has_reduced:
            self._count_drop()
        self._forget_gradients()

    def abandon(self) -> None:
        """Forget the current step without telling the other ranks, since the job is ending."""
        super().abandon()
        self._close_round()
        self._error, self._is_adding, self._is_last_pass = None, False, False
        self._forget_gradients()

    @contextlib.contextmanager
    def watch_clipping(self, records: list[GradientRecord]) -> Iterator[None]:
        """Detect clipping of gradients that the script has assigned, before their reduction."""
        assigned = [] if self.has_reduced else [s for s in records if s.is_owned and not s.is_local]
        with self._edits.watch_clipping(assigned):
            yield

    # ---- Between passes ----

    def _on_shutdown(self) -> None:
        if self._round is not None or self._is_adding or self._is_last_pass:
            self.abandon()
            self._error = HorovodInternalError(SHUT_DOWN)

    def _begin_step(self) -> None:
        self._protocol.rounds = 0
        self._flags: _Flags | None = None  # The flags of the step's last round.
        self._refusal: str | None = None  # If set, why these gradients must not be applied.
        self._is_final = self._has_new_pass = False
        self._edits = self._new_edits()

    def _new_edits(self) -> Edits:
        # Clipping that changes no rank's gradient cannot change their average, but may change their
        # sum.
        return Edits(counts_any_write=self.reduction.op != Average)

    def _forget_gradients(self) -> None:
        self._queued.wait()
        if self._has_marks:
            self._has_marks = False
            for record in self.records:
                record.forget()
        self._begin_step()

    def _after_step(self) -> None:
        # A script may keep its gradients and accumulate into them in the next step. Averaging them
        # again changes nothing, but any other op must exclude the part that is already reduced.
        if self.reduction.op == Average or not self.has_peers:
            self._forget_gradients()
            return
        for record in self.records:
            record.passes, record.is_local, record.shared = 0, False, None
        self._begin_step()
        self._edits.watch_applied(self.records)

    def _on_new_list(self, added: list[GradientRecord]) -> None:
        # A gradient that was sent early may get a second part later, which works only for sums.
        self._buckets = _Buckets(self.records, may_send_early=self.reduction.op in (Average, Sum))
        self._owns_all = False
        if added and self.has_peers:
            self._take_over(added, keeps_gradients=False)
            self._is_final = False

    def _prepare(self, keeps_gradients: bool) -> None:
        if self._leave_pass():
            self._note_end_of_pass()
        self._finish_due_round()
        self.enter()
        if self.has_peers and not self._owns_all:
            self._take_over(
                [record for record in self.records if not record.is_owned], keeps_gradients
            )
            self._owns_all = True

    def _finish_due_round(self) -> None:
        """Run the round that a backward pass has made due, even if the pass raised."""
        self._notice_shutdown()
        if self._round is None and (self._is_adding or self._is_last_pass):
            self._start_round(Situation.PASSING, self._lacks_passes())
        if self._round is not None:
            self._finish_round()

    def _take_over(self, records: list[GradientRecord], keeps_gradients: bool) -> None:
        for record in records:
            key = id(record.parameter)
            owner = _owners.get(key)
            if owner is not None and owner is not self and key in owner._record_of:
                if keeps_gradients and Sum in (self.reduction.op, owner.reduction.op):
                    raise ValueError(
                        f"The gradient of '{record.name}' would be summed twice, by two "
                        "optimizers. Call zero_grad() on the one that is to step, before backward"
                    )
                if keeps_gradients:
                    owner._edits.look()
                    self._edits.local = self._edits.local or owner._edits.local
                owner._record_of[key].is_owned = owner._owns_all = False
                owner._record_of[key].forget()
            _owners[key], record.is_owned = self, True
            self._is_final &= not keeps_gradients

    def _notice_edits(self) -> None:
        """Detect what the script has zeroed or edited, with or without `zero_grad`."""
        is_untouched, has_zeroed_local = self._edits.is_untouched(), self._edits.look()
        if self.has_reduced:
            owned = (record.parameter.grad for record in self._by_size if record.is_owned)
            if not is_untouched and are_all_zero(owned):
                self._forget_gradients()
        elif has_zeroed_local and not any(record.is_local for record in self.records):
            self._count_drop()
            self._begin_step()

    def _raise_error(self) -> None:
        if self._error is not None:
            error, self._error = self._error, None
            raise error

    # ---- In backward ----

    def _begin_pass(self, first: GradientRecord) -> None:
        self._finish_due_round()
        self.refresh()
        self._raise_error()
        self._notice_edits()
        self._pass_number += 1
        self._arrivals = 0
        for bucket in self._buckets.all:
            bucket.missing = len(bucket.records)

    def _before_adding_to_reduced(self, record: GradientRecord) -> None:
        gradient = record.parameter.grad
        if record.is_sent:
            if record not in self._set_aside:
                self._set_aside[record], record.parameter.grad = gradient, None
        elif not record.is_local:
            if gradient is None or are_all_zero([gradient]):
                record.forget()
            else:
                record.shared = gradient.detach().clone()

    def _on_gradient(self, record: GradientRecord) -> None:
        if (device := record.parameter.get_device()) >= 0:
            record.stream = device, current_raw_stream(device)
        if record.last_pass == self._pass_number or not record.is_owned:
            return
        self._arrivals += 1
        record.last_pass, record.arrival, record.is_local = self._pass_number, self._arrivals, True
        record.passes += 1
        self._is_adding = self._has_marks = True
        if record.passes < self.passes_per_step:
            return
        if record.passes > self.passes_per_step:
            raise AssertionError(
                f"The gradient of '{record.name}' was computed more than backward_passes_per_step "
                f"times ({self.passes_per_step}) before step(). Raise backward_passes_per_step, "
                "or drop the earlier ones with optimizer.zero_grad()"
            )
        self._is_last_pass = True
        if (bucket := record.bucket) is not None:
            bucket.missing -= 1
            # If the script has its own hook, that may be about to change this gradient.
            if bucket.missing == 0 and count_accumulation_hooks(record.parameter) <= 1:
                bucket.send(self._protocol.name, self.reduction, is_complete=True)

    def _end_pass(self) -> None:
        # This was `torch.autograd.grad`, whose results the script may assign.
        if not self._arrivals:
            intercept_clipping()
        self._note_end_of_pass()
        if self._is_last_pass:
            # Let the pass end for the other optimizers first, so that they can send headers on
            # demand.
            after_backward(self._reduce_after_pass)
        elif local := [record for record in self.records if record.is_local]:
            self._edits.watch_local(local)

    def _reduce_after_pass(self) -> None:
        self._finish_due_round()
        # Raise now, as the other ranks may. Otherwise this rank could wait for them in a
        # collective.
        if isinstance(self._error, OutOfStepError):
            self._raise_error()

    def _note_end_of_pass(self) -> None:
        if self._is_adding:
            self._is_adding, self._is_final, self._has_new_pass = False, False, True

    def _lacks_passes(self) -> bool:
        limit = self.passes_per_step
        return any(each.parameter.requires_grad for each in self.records if each.passes < limit)

    # ---- Rounds ----

    def _serve(self) -> None:
        if self._round is None and (self._is_adding or self._is_last_pass):
            self._start_round(Situation.PASSING, self._lacks_passes())
        elif self._round is None:
            self.refresh()
            self._notice_edits()
            self._start_round(Situation.BLOCKED, may_go_on=True)
        # All ranks finish their open rounds in the same order, or they could deadlock.
        names = {
            each: each._round.header.name
            for each in _in_round
            if each._round is not None and each._round.thread == threading.get_ident()
        }
        in_order = sorted(names, key=names.__getitem__)
        for index, reducer in enumerate(in_order, start=1):
            reducer._await_header_beside(in_order[index:])
            reducer._finish_round()
        if isinstance(self._error, OutOfStepError):
            self._raise_error()

    def _await_header_beside(self, later: list[GradientReducer]) -> None:
        """Wait for the open round's header, and meanwhile send the gradients of `later` rounds.

        A rank may be unable to send this header until it has got those gradients.
        """
        own = self._round
        with _IGNORING_FAILURE:
            while later and own and not _native.wait_for(own.header.handle, _POLL_SECONDS):
                for each in later:
                    if each._round is not None:
                        each._round.send_if_ready(each.reduction, each._edits.local)

    def _start_round(
        self, situation: Situation, may_go_on: bool = False, is_stepping: bool = False
    ) -> None:
        for record, first in self._set_aside.items():
            if record.parameter.grad is not None:
                self._repeats[record] = record.parameter.grad
            record.parameter.grad = first
        self._set_aside = {}
        edits = self._edits
        edits.local = self._buckets.find_edited() or edits.find_local()
        if not self._buckets.has_agreed:
            self._describe()  # The model may have been moved since the optimizer was wrapped.
        flags = _Flags(
            may_go_on=may_go_on,
            is_blocked=situation is Situation.BLOCKED,
            is_stepping=is_stepping,
            is_not_stepping=not is_stepping,
            has_gradients=self._has_new_pass or self.has_reduced,
            has_new_gradients=self._has_new_pass or bool(self._flags and self._flags.is_mixed),
            has_repeats=self._repeats,
            was_interrupted=self._is_adding,
            edited_local=edits.local,
            edited_reduced=edits.has_edited_reduced,
            kept_reduced=self.has_reduced and not edits.has_edited_reduced,
        )
        # The script may have assigned the gradients, as from `torch.func`.
        if not flags.has_gradients:
            intercept_clipping()
        self._is_adding = self._is_last_pass = self._has_new_pass = False
        self._round = _Round(self._protocol, self._buckets, flags, situation)
        self._has_marks = True
        _in_round.add(self)

    def _finish_round(self) -> None:
        """Wait for the open round. If the wait is interrupted, the round stays open."""
        while (own := self._round) is not None and not own.is_busy:
            own.thread = threading.get_ident()
            with _IGNORING_FAILURE:
                self._protocol.wait(own.header.handle)
            if self._round is not own:  # The round was finished on demand, during the wait.
                continue
            own.is_busy = True
            try:
                self._end_round(own, *own.conclude(self.reduction, self._edits.local, self._queued))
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
            for record, repeat in repeats.items():
                record.add_local(repeat)
            self._start_round(own.situation, own.own_flags.may_go_on, own.own_flags.is_stepping)
        else:
            self._edits.watch_reduced(self.records, has_values=flags.is_mixed)

    def _close_round(self) -> None:
        self._round, self._set_aside, self._repeats = None, {}, {}
        self._buckets.forget_transfers()
        _in_round.discard(self)


class _Flags(NamedTuple):
    """The flags of a header.

    A rank sends a truth value for each. It gets back a list, which is empty or holds one of the
    ranks that set the flag.
    """

    may_go_on: Any  # More backward passes may follow in this step.
    is_blocked: Any  # The rank sends the header on demand, from inside another collective.
    is_stepping: Any  # The rank is in `step`, so its script cannot edit the result any more.
    is_not_stepping: Any
    has_gradients: Any  # The rank has had a pass or a round in this step.
    has_new_gradients: (
        Any  # The rank has had a pass since the last round, or that round `is_mixed`.
    )
    has_repeats: Any  # A pass accumulated into a gradient that it had already sent.
    was_interrupted: Any
    edited_local: Any
    edited_reduced: Any
    kept_reduced: Any

    @property
    def is_mixed(self) -> bool:
        """Whether some ranks get the result too late to edit it, while others still can."""
        return bool(self.is_blocked or (self.is_stepping and self.is_not_stepping))

    def find_refusal(self, own_edit: GradientRecord | None) -> str | None:
        """Return why stepping with these gradients would differ from one process, or None."""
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
        if self.edited_reduced and self.kept_reduced and self.has_new_gradients:
            return (
                f"Rank {self.edited_reduced[0]} has changed the reduced gradients and rank "
                f"{self.kept_reduced[0]} has not, as when one rank clips without a backward pass "
                f"of its own. {remedy}"
            )
        return None


class _Round:
    """One round of reduction. The constructor sends its header."""

    def __init__(
        self, protocol: StepProtocol, buckets: _Buckets, flags: _Flags, situation: Situation
    ) -> None:
        self.own_flags, self.situation = flags, situation
        self.thread = threading.get_ident()
        self.is_busy = False  # A call further up the stack is in `conclude`.
        self._protocol, self._buckets = protocol, buckets
        self._agreement: Agreement | None = None
        self._early_error: HorovodInternalError | NotImplementedError | None = None
        self._rest: DenseTransfer | None = None
        self._has_sent_all = buckets.have_sent_all()
        if self._has_sent_all:
            codes = [DENSE << _ARRIVAL_BITS] * len(buckets.records)
        else:
            codes = [_code_of(record, flags.has_gradients) for record in buckets.records]
        codes += [bucket.transfer is not None for bucket in buckets.all]
        self.header = protocol.send(flags, codes, situation)

    def conclude(
        self, reduction: Reduction, own_edit: GradientRecord | None, queued: QueuedOnGpus
    ) -> tuple[_Flags, str | None]:
        """Finish the round, and store the results in `.grad`. It can be repeated after an
        interrupt.

        Returns:
            The flags of all ranks, and a reason why the gradients must not be applied, or None. If
                there is a reason, nothing is stored.
        """
        try:
            if self._early_error is not None:
                raise self._early_error
            flags, refusal, layouts, sparse = self._send_dense(reduction, own_edit)
            for record in sparse:
                reduce_sparse(
                    record, layouts[record], f"{self.header.name}, {record.name}", reduction
                )
            for transfer in (transfers := self._transfers()):
                transfer.wait(queued)
            for transfer in transfers if refusal is None else ():
                transfer.store(layouts)
        except (HorovodInternalError, NotImplementedError) as error:
            # Wait for the transfers, unless the ranks' parameters differ: then some would never
            # match.
            if self._agreement or not isinstance(error, PermanentHorovodInternalError):
                for transfer in self._transfers():
                    with _IGNORING_FAILURE:
                        transfer.wait(queued)
            raise
        return flags, refusal

    def send_if_ready(self, reduction: Reduction, own_edit: GradientRecord | None) -> None:
        """If the header has arrived, start its dense transfers. `conclude` raises any error."""
        if self._agreement or self._early_error or not _native.wait_for(self.header.handle, 0):
            return
        try:
            self._send_dense(reduction, own_edit)
        except (HorovodInternalError, NotImplementedError) as error:
            self._early_error = error

    def _send_dense(
        self, reduction: Reduction, own_edit: GradientRecord | None
    ) -> tuple[_Flags, str | None, dict[GradientRecord, int], list[GradientRecord]]:
        """Read the header, and send the dense gradients that are left. It can be repeated.

        Returns:
            The results of `conclude`, the layouts that are not DENSE, and the records that are
                left to be reduced as sparse.
        """
        agreement = self._agreement = self._agreement or self._protocol.receive(self.header)
        flags = _Flags(*agreement.flags)
        self._buckets.agree(agreement, self.header.name, reduction)
        if agreement.error is not None:
            raise agreement.error
        refusal = flags.find_refusal(own_edit)
        if refusal is not None or self._has_sent_all:
            return flags, refusal, {}, []
        codes = dict(zip(self._buckets.records, agreement.codes))
        # No rank ran a pass, so the script wrote them, perhaps via `.data`.
        if not flags.has_gradients:
            for record in codes:
                record.is_local |= record.is_reduced
                record.is_reduced, record.shared = False, None
        least_dense, name = DENSE << _ARRIVAL_BITS, self.header.name
        layouts = {
            record: code >> _ARRIVAL_BITS for record, code in codes.items() if code < least_dense
        }
        sparse = {
            record: layout
            for record, layout in layouts.items()
            if layout != ABSENT and not record.is_sent
            if layout == EMPTY or not reduction.sparse_as_dense
        }
        arrivals = {
            record: code % (1 << _ARRIVAL_BITS)
            for record, code in codes.items()
            if code >> _ARRIVAL_BITS and not record.is_sent and record not in sparse
        }
        if arrivals:
            self._rest = DenseTransfer(list(arrivals), f"{name}, rest", reduction)
            self._buckets.note_late(arrivals)
        return flags, None, layouts, list(sparse)

    def _transfers(self) -> list[DenseTransfer]:
        return list(filter(None, (*map(_transfer_of, self._buckets.all), self._rest)))


def _code_of(record: GradientRecord, has_gradients: bool) -> int:
    gradient = record.parameter.grad
    if not record.is_local:
        if gradient is None or not record.is_owned or is_placeholder(gradient):
            return ABSENT
        if not record.is_reduced:  # The script has assigned this gradient, or kept it from before.
            record.is_local = True
        elif has_gradients:
            return ABSENT
    return layout_of(gradient) << _ARRIVAL_BITS | record.arrival


class _Bucket:
    """A group of gradients that is sent as soon as backward has computed all of them."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.records: list[GradientRecord] = []
        self.missing = 0
        self.transfer: DenseTransfer | None = None

    @eager
    def send(self, name: str, reduction: Reduction, is_complete: bool = False) -> None:
        """Start reducing the gradients, with zeros for those that this rank does not have."""
        name = f"{name}, bucket {self.number}"
        self.transfer = DenseTransfer(self.records, name, reduction, is_complete)


class _Buckets:
    """The buckets of one list of parameters. There are none before its first round."""

    def __init__(self, records: list[GradientRecord], may_send_early: bool) -> None:
        self.records = records
        self.all: list[_Bucket] = []
        self.has_agreed = False
        self._excluded = set() if may_send_early else set(records)
        self._late: Mapping[GradientRecord, int] = {}
        self._rounds = 0
        self._last_seen: dict[GradientRecord, int] = {}
        self._arrivals: dict[GradientRecord, int] = {}
        for record in records:
            record.bucket = None

    def agree(self, agreement: Agreement, name: str, reduction: Reduction) -> None:
        """Apply the result of a header: send each bucket that another rank has already sent."""
        if not self.has_agreed:
            self.has_agreed = True
            for record in self.records:
                record.choose_memory_format(agreement.has_same_layout)
        for bucket, was_sent in zip(self.all, agreement.codes[len(self.records) :]):
            if was_sent and bucket.transfer is None:
                bucket.send(name, reduction)

    def have_sent_all(self) -> bool:
        """Return whether every gradient has been sent in a bucket, dense and in place."""
        sent = [len(each.records) for each in self.all if each.transfer and each.transfer.is_plain]
        return sum(sent) == len(self.records)

    def find_edited(self) -> GradientRecord | None:
        """Return a record whose gradient the script has changed since its bucket was sent."""
        for bucket in self.all:
            if bucket.transfer is not None and (record := bucket.transfer.find_edited()):
                return record
        return None

    def note_late(self, arrivals: Mapping[GradientRecord, int]) -> None:
        """Record this round's gradients that no bucket has sent, and their order in backward."""
        self._late = arrivals

    def end_round(self, were_repeats: bool) -> None:
        """Update the buckets from this round.

        `were_repeats` means that the round carried only second parts of gradients that one pass had
        accumulated into twice. Those parameters are kept out of buckets from now on.
        """
        late, self._late = self._late, {}
        if late:
            self._rounds += 1
            sent = (record for bucket in self.all if bucket.transfer for record in bucket.records)
            self._last_seen.update(dict.fromkeys((*sent, *late), self._rounds))
            self._arrivals.update(late)
            self._excluded.update(late if were_repeats else ())
            recent = {
                record
                for record, at in self._last_seen.items()
                if at > self._rounds - _MAX_ABSENT_ROUNDS
            }
            if recent - self._excluded != {record for each in self.all for record in each.records}:
                self._fill(recent - self._excluded)
        self.forget_transfers()

    def forget_transfers(self) -> None:
        """Mark all buckets and gradients as not sent."""
        self._late = {}
        for bucket in self.all:
            bucket.transfer = None
        for record in self.records:
            record.is_sent = False

    def _fill(self, members: set[GradientRecord]) -> None:
        self.all, room, device = [], 0, None
        for record in self.records:
            record.bucket = None
        for record in sorted(members, key=lambda record: (self._arrivals[record], record.name)):
            parameter = record.parameter
            if room <= 0 or parameter.device != device:
                self.all.append(_Bucket(len(self.all)))
                room = _BYTES_ON_CPU if parameter.is_cpu else _BYTES_ON_GPU
                device = parameter.device
            record.bucket = self.all[-1]
            record.bucket.records.append(record)
            room -= parameter.numel() * parameter.element_size()
