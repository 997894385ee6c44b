"""One round, which reduces all gradients that the ranks have computed since the last.

It has three parts: the buckets that backward has sent early, a header, and whatever the header
shows to be left. Every rank runs the same operations, since all decide by the header alone.
"""

from __future__ import annotations

import contextlib
import threading
from typing import Any, NamedTuple

from horovod.common.exceptions import HorovodInternalError, PermanentHorovodInternalError
from horovod.common.steps import Agreement, Situation, StepProtocol
from horovod.torch.gradients.buckets import Buckets
from horovod.torch.gradients.placeholders import is_placeholder
from horovod.torch.gradients.slot import ABSENT, DENSE, EMPTY, Slot, layout_of
from horovod.torch.gradients.transfer import DenseTransfer, Reduction, reduce_sparse

# A gradient's code in a header is its layout, and below that its place in the backward pass.
_ARRIVAL_BITS = 32


class Flags(NamedTuple):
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


class Round:
    """Making one sends the header."""

    def __init__(
        self, protocol: StepProtocol, buckets: Buckets, flags: Flags, situation: Situation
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

    def conclude(self, reduction: Reduction, own_edit: Slot | None) -> tuple[Flags, str | None]:
        """Leave the results in `.grad`, unless there is a refusal. It can be called again.

        Returns:
            The flags of all ranks, and that refusal.
        """
        try:
            agreement = self._agreement = self._agreement or self._protocol.receive(self.header)
            flags = Flags(*agreement.flags)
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
        self, codes: dict[Slot, int], flags: Flags, reduction: Reduction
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
