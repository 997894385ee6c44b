"""Groups the gradients that are sent while backward is still running.

The groups follow from the headers of earlier rounds, so they are the same on every rank.
"""

from __future__ import annotations

from typing import Mapping

from horovod.common.steps import Agreement
from horovod.torch.compiling import eager
from horovod.torch.gradients.slot import Slot
from horovod.torch.gradients.transfer import DenseTransfer, Reduction

# A bucket is full at this size. Below it, starting an operation costs more than the overlap gains.
_BYTES_ON_CPU, _BYTES_ON_GPU = 256 << 10, 8 << 20
# A gradient leaves its bucket after so many rounds without it, since it holds up the others.
_PATIENCE = 8


class Bucket:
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


class Buckets:
    """The buckets of one list of parameters. There are none before its first round."""

    def __init__(self, slots: list[Slot], may_send_early: bool) -> None:
        self.slots = slots
        self.all: list[Bucket] = []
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
                self.all.append(Bucket(len(self.all)))
                room = _BYTES_ON_CPU if parameter.is_cpu else _BYTES_ON_GPU
                device = parameter.device
            slot.bucket = self.all[-1]
            slot.bucket.slots.append(slot)
            room -= parameter.numel() * parameter.element_size()
