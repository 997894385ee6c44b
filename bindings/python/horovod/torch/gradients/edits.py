"""Finds out what a script has done to its gradients between the moments at which we see them."""

from __future__ import annotations

import itertools
import math
import weakref
from typing import Any, Iterable, Sequence

import torch
from torch import Tensor

from horovod.torch.gradients.slot import Slot
from horovod.torch.internals import foreach_norm, values_of, version_of


class Edits:
    """The edits of one step.

    Attributes:
        local: A slot that was edited while it had a part that was not yet reduced.
        has_edited_reduced: Whether any has been edited since the last round.
    """

    def __init__(self) -> None:
        self.local: Slot | None = None
        self.has_edited_reduced = False
        self._of_local: Snapshot | None = None
        self._of_reduced: Snapshot | None = None
        self._of_last_step: Snapshot | None = None
        self._witness: Snapshot | None = None
        self._rewritten: list[Slot] = []

    def watch_local(self, slots: Sequence[Slot]) -> None:
        """Watch the sums of an accumulation."""
        self._of_local = Snapshot(slots, has_norms=True)

    def watch_reduced(self, slots: Sequence[Slot], has_norms: bool) -> None:
        """Watch the results of a round that another will follow."""
        self._of_reduced = Snapshot(slots, has_norms)

    def watch_final(self, slots: Iterable[Slot]) -> None:
        """Watch one gradient on a GPU, so that `is_untouched` can answer without a wait."""
        on_gpu = (slot for slot in slots if slot.is_reduced and not slot.parameter.is_cpu)
        if witness := list(itertools.islice(on_gpu, 1)):
            self._witness = Snapshot(witness, has_norms=False)

    def watch_applied(self, slots: Sequence[Slot]) -> None:
        """Watch the reduced gradients that the last step has left behind."""
        self._of_last_step = Snapshot(slots, has_norms=False)

    def is_untouched(self) -> bool:
        """Return True if the final gradients have certainly not been zeroed."""
        return self._witness is not None and not any(self._witness.find_changes())

    def look(self) -> bool:
        """Stop watching, and forget what was zeroed. Return whether that had a local part."""
        zeroed: list[Slot] = []
        if self._of_last_step is not None:
            cleared, self._rewritten = self._of_last_step.compare()
            for slot in (*cleared, *self._rewritten):
                slot.forget()
        if self._of_reduced is not None:
            self.has_edited_reduced |= any(self._of_reduced.compare())
        if self._of_local is not None:
            zeroed, edited = self._of_local.compare()
            self.local = next((slot for slot in edited if slot.is_local), self.local)
            for slot in zeroed:
                slot.forget()
        self._of_local = self._of_reduced = self._of_last_step = self._witness = None
        return bool(zeroed)

    def find_local(self) -> Slot | None:
        """Return `local`, or a slot of which nobody can tell what part is reduced already."""
        return next((slot for slot in self._rewritten if slot.passes), self.local)


class Snapshot:
    """The identity and the version of each gradient.

    With `has_norms` it has their norms too, which show a write through `.data`.
    """

    def __init__(self, slots: Sequence[Slot], has_norms: bool) -> None:
        pairs = [(slot, each) for slot in slots if (each := slot.parameter.grad) is not None]
        self._slots = [slot for slot, _ in pairs]
        self._seen = [(weakref.ref(each), version_of(each)) for _, each in pairs]
        self._norms = _Norms([each for _, each in pairs]) if has_norms else None

    def find_changes(self) -> list[bool]:
        """Return whether each gradient has been replaced or written to, but not through `.data`."""
        gradients = (slot.parameter.grad for slot in self._slots)
        return [
            gradient is None or gradient is not seen() or version_of(gradient) != version
            for gradient, (seen, version) in zip(gradients, self._seen)
        ]

    def compare(self) -> tuple[list[Slot], list[Slot]]:
        """Return the slots whose gradients have been zeroed, and those changed in another way."""
        changes = self.find_changes()
        zeroed: list[Slot] = []
        edited: list[Slot] = []
        if self._norms is not None or any(changes):
            norms = _Norms([slot.parameter.grad for slot in self._slots]).read()
            old_norms = norms if self._norms is None else self._norms.read()
            for slot, has_changed, old, new in zip(self._slots, changes, old_norms, norms):
                if has_changed or (new != old and not (math.isnan(new) and math.isnan(old))):
                    (edited if new else zeroed).append(slot)
        return zeroed, edited


class _Norms:
    """The norm of each gradient, or 0 for None. Only reading them waits for a GPU."""

    def __init__(self, gradients: Sequence[Tensor | None]) -> None:
        self._count = len(gradients)
        kinds: dict[tuple[Any, ...], dict[int, Tensor]] = {}
        with torch.no_grad():
            for index, each in enumerate(gradients):
                if each is not None and (values := values_of(each)).numel():
                    kinds.setdefault((values.get_device(), values.dtype), {})[index] = values
            self._parts = [(list(kind), _norms_of(list(kind.values()))) for kind in kinds.values()]

    def read(self) -> list[float]:
        norms = [0.0] * self._count
        for indices, part in self._parts:
            for index, norm in zip(indices, part.tolist()):
                norms[index] = norm
        return norms


def _norms_of(tensors: list[Tensor]) -> Tensor:
    if tensors[0].element_size() > 2:
        return torch.stack(list(foreach_norm(tensors)))
    # In 16 bits a norm would overflow, or hide a change.
    return torch.stack([torch.linalg.vector_norm(each, dtype=torch.float32) for each in tensors])
