"""Finds out what a script has done to its gradients between the moments at which we see them."""

from __future__ import annotations

import contextlib
import itertools
import math
import weakref
from operator import attrgetter, mul
from typing import Any, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from horovod import _native
from horovod.torch.gradients.slot import Slot, are_all_zero, gradients_of, is_channels_last
from horovod.torch.internals import foreach_norm, values_of, versions_of

_SAMPLE_BYTES = 256


class Edits:
    """The edits of one step.

    Attributes:
        local: A slot that was edited while it had a part that was not yet reduced.
        has_edited_reduced: Whether any has been edited since the last round.
    """

    def __init__(self, counts_any_write: bool) -> None:
        """With `counts_any_write`, a write to a local sum is an edit even if no value changes."""
        self._counts_any_write = counts_any_write
        self.local: Slot | None = None
        self.has_edited_reduced = False
        self._of_local: Snapshot | None = None
        self._of_reduced: Snapshot | None = None
        self._of_last_step: Snapshot | None = None
        self._witness: tuple[Slot, weakref.ref[Tensor], list[int]] | None = None
        self._rewritten: list[Slot] = []
        self._clipped: dict[Slot, weakref.ref[Tensor]] = {}

    def watch_local(self, slots: Sequence[Slot]) -> None:
        """Watch the sums of an accumulation."""
        self._of_local = Snapshot(slots, has_values=True)

    def watch_reduced(self, slots: Sequence[Slot], has_values: bool) -> None:
        """Watch the results of a round that another will follow."""
        self._of_reduced = Snapshot(slots, has_values)

    def watch_final(self, slots: Iterable[Slot]) -> None:
        """Watch the first gradient, so that `is_untouched` need not wait for a GPU."""
        for slot in slots:
            if (gradient := slot.parameter.grad) is not None and slot.is_reduced:
                self._witness = slot, weakref.ref(gradient), versions_of([gradient])
                return

    def watch_applied(self, slots: Sequence[Slot]) -> None:
        """Watch the reduced gradients that the last step has left behind."""
        self._of_last_step = Snapshot(slots, has_values=False)

    @contextlib.contextmanager
    def watch_clipping(self, slots: Sequence[Slot]) -> Iterator[None]:
        """Count what this context changes as edited, unless it is zeroed or replaced afterwards."""
        before = Snapshot(slots, has_values=True)
        yield
        _, edited = before.compare(self._counts_any_write)
        self._clipped.update(zip(edited, map(weakref.ref, gradients_of(edited))))

    def is_untouched(self) -> bool:
        """Return whether that gradient is as it was, so that not all can have been zeroed."""
        if self._witness is None:
            return False
        slot, seen, version = self._witness
        gradient = slot.parameter.grad
        if gradient is None or gradient is not seen() or versions_of([gradient]) != version:
            return False
        if not gradient.is_cpu:
            return True
        # It may have been zeroed through `.data`, which on the CPU is cheap to rule out.
        size = min(gradient.numel() * gradient.element_size(), _SAMPLE_BYTES)
        is_plain = not gradient.is_sparse and gradient.is_contiguous()
        return is_plain and _native.checksum(gradient.data_ptr(), size) != 0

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
            zeroed, edited = self._of_local.compare(self._counts_any_write)
            self.local = next((slot for slot in edited if slot.is_local), self.local)
            for slot in zeroed:
                slot.forget()
        for slot, clipped in list(self._clipped.items()):
            if slot.parameter.grad is not clipped() or are_all_zero([slot.parameter.grad]):
                del self._clipped[slot]
        self._of_local = self._of_reduced = self._of_last_step = self._witness = None
        return bool(zeroed)

    def find_local(self) -> Slot | None:
        """Return `local`, a clipped slot, or one of which nobody can tell what part is reduced."""
        unclear = (slot for slot in self._rewritten if slot.passes)
        return next(itertools.chain(self._clipped, unclear), self.local)


class Snapshot:
    """The identity and the version of each gradient.

    With `has_values` it has a digest of their values too, which shows a write through `.data`.
    """

    def __init__(self, slots: Sequence[Slot], has_values: bool) -> None:
        gradients = gradients_of(slots)
        self._slots = [slot for slot, each in zip(slots, gradients) if each is not None]
        gradients = [each for each in gradients if each is not None]
        self._seen, self._versions = list(map(weakref.ref, gradients)), versions_of(gradients)
        self._digests = _Digests(gradients) if has_values else None

    def find_writes(self) -> list[bool]:
        """Return whether each gradient has been replaced or written to, but not through `.data`."""
        gradients = gradients_of(self._slots)
        seen = zip(gradients, self._seen, versions_of(gradients), self._versions)
        return [each is None or each is not old() or now != then for each, old, now, then in seen]

    def compare(self, counts_any_write: bool = False) -> tuple[list[Slot], list[Slot]]:
        """Return the slots whose gradients have been zeroed, and those changed in another way."""
        writes = self.find_writes()
        if self._digests is None and not any(writes):
            return [], []
        digests = _Digests(gradients_of(self._slots)).read()
        former = digests if self._digests is None else self._digests.read()
        counts_any_write |= self._digests is None
        zeroed: list[Slot] = []
        edited: list[Slot] = []
        for slot, was_written, old, new in zip(self._slots, writes, former, digests):
            if new != old or (was_written and (counts_any_write or not new)):
                # On the CPU, negative zeros have a digest.
                is_zero = not new or (slot.parameter.is_cpu and are_all_zero([slot.parameter.grad]))
                (zeroed if is_zero else edited).append(slot)
        return zeroed, edited


class _Digests:
    """A number for each gradient, which is 0 for None and for zeros.

    It is a checksum on the CPU, and the norm on a GPU. Only `read` waits for a GPU.
    """

    def __init__(self, gradients: Sequence[Any]) -> None:
        self._norms: list[tuple[list[int], Tensor]] = []
        if _are_contiguous_on_cpu(gradients):
            sizes = map(mul, map(Tensor.numel, gradients), map(Tensor.element_size, gradients))
            addresses = map(Tensor.data_ptr, gradients)
            self._numbers: list[float] = list(map(_native.checksum, addresses, sizes))
            return
        self._numbers = [0] * len(gradients)
        on_gpus: dict[tuple[Any, ...], dict[int, Tensor]] = {}
        for index, gradient in enumerate(gradients):
            if gradient is None:
                continue
            values = values_of(gradient)
            if values.is_cpu:
                if not (values.is_contiguous() or is_channels_last(values)):
                    values = values.contiguous()
                size = values.numel() * values.element_size()
                self._numbers[index] = _native.checksum(values.data_ptr(), size)
            elif values.numel():
                on_gpus.setdefault((values.get_device(), values.dtype), {})[index] = values
        self._norms = [(list(kind), _norms_of(list(kind.values()))) for kind in on_gpus.values()]

    def read(self) -> list[float]:
        for indices, norms in self._norms:
            for index, norm in zip(indices, norms.tolist()):
                self._numbers[index] = -1 if math.isnan(norm) else norm
        return self._numbers


def _are_contiguous_on_cpu(gradients: Sequence[Any]) -> bool:
    return (
        {*map(type, gradients)} == {Tensor}
        and {*map(attrgetter("is_cpu", "layout"), gradients)} == {(True, torch.strided)}
        and all(map(Tensor.is_contiguous, gradients))
    )


@torch.no_grad()
def _norms_of(tensors: list[Tensor]) -> Tensor:
    if tensors[0].element_size() > 2:
        return torch.stack(list(foreach_norm(tensors)))
    # In 16 bits a norm would overflow, or hide a change.
    return torch.stack([torch.linalg.vector_norm(each, dtype=torch.float32) for each in tensors])
