"""Detects whether the script has zeroed or modified gradients since we last saw them."""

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
from horovod.torch.gradients.record import (
    GradientRecord,
    are_all_zero,
    gradients_of,
    is_channels_last,
)
from horovod.torch.internals import foreach_norm, values_of, versions_of

_SAMPLE_BYTES = 256


class Edits:
    """Tracks the script's edits to the gradients of one step.

    Attributes:
        local: A record whose gradient was edited before it was fully reduced, or None.
        has_edited_reduced: Whether any reduced gradient has been edited since the last round.
    """

    def __init__(self, counts_any_write: bool) -> None:
        """With `counts_any_write`, any write to a local gradient counts as an edit."""
        self._counts_any_write = counts_any_write
        self.local: GradientRecord | None = None
        self.has_edited_reduced = False
        self._of_local: Snapshot | None = None
        self._of_reduced: Snapshot | None = None
        self._of_last_step: Snapshot | None = None
        self._sentinel: tuple[GradientRecord, weakref.ref[Tensor], list[int]] | None = None
        self._rewritten: list[GradientRecord] = []
        self._clipped: dict[GradientRecord, weakref.ref[Tensor]] = {}

    def watch_local(self, records: Sequence[GradientRecord]) -> None:
        """Watch the locally accumulated gradients until the next backward pass."""
        self._of_local = Snapshot(records, has_values=True)

    def watch_reduced(self, records: Sequence[GradientRecord], has_values: bool) -> None:
        """Watch the results of a round that is not the last of its step."""
        self._of_reduced = Snapshot(records, has_values)

    def watch_final(self, records: Iterable[GradientRecord]) -> None:
        """Watch one gradient as a sentinel, so that `is_untouched` need not wait for a GPU."""
        for record in records:
            if (gradient := record.parameter.grad) is not None and record.is_reduced:
                self._sentinel = record, weakref.ref(gradient), versions_of([gradient])
                return

    def watch_applied(self, records: Sequence[GradientRecord]) -> None:
        """Watch the reduced gradients that the last step has left behind."""
        self._of_last_step = Snapshot(records, has_values=False)

    @contextlib.contextmanager
    def watch_clipping(self, records: Sequence[GradientRecord]) -> Iterator[None]:
        """Count gradients that change in this context as edited, unless they are reset later."""
        before = Snapshot(records, has_values=True)
        yield
        _, edited = before.compare(self._counts_any_write)
        self._clipped.update(zip(edited, map(weakref.ref, gradients_of(edited))))

    def is_untouched(self) -> bool:
        """Return whether the sentinel is unchanged, so that not all gradients can be zeroed."""
        if self._sentinel is None:
            return False
        record, seen, version = self._sentinel
        gradient = record.parameter.grad
        if gradient is None or gradient is not seen() or versions_of([gradient]) != version:
            return False
        if not gradient.is_cpu:
            return True
        # It may have been zeroed through `.data`. On the CPU that is cheap to check.
        size = min(gradient.numel() * gradient.element_size(), _SAMPLE_BYTES)
        is_plain = not gradient.is_sparse and gradient.is_contiguous()
        return is_plain and _native.checksum(gradient.data_ptr(), size) != 0

    def look(self) -> bool:
        """Stop watching, and reset the records of zeroed gradients.

        Returns:
            Whether a gradient was zeroed that had not been reduced yet.
        """
        zeroed: list[GradientRecord] = []
        if self._of_last_step is not None:
            cleared, self._rewritten = self._of_last_step.compare()
            for record in (*cleared, *self._rewritten):
                record.forget()
        if self._of_reduced is not None:
            self.has_edited_reduced |= any(self._of_reduced.compare())
        if self._of_local is not None:
            zeroed, edited = self._of_local.compare(self._counts_any_write)
            self.local = next((record for record in edited if record.is_local), self.local)
            for record in zeroed:
                record.forget()
        for record, clipped in list(self._clipped.items()):
            if record.parameter.grad is not clipped() or are_all_zero([record.parameter.grad]):
                del self._clipped[record]
        self._of_local = self._of_reduced = self._of_last_step = self._sentinel = None
        return bool(zeroed)

    def find_local(self) -> GradientRecord | None:
        """Return a record that was edited or clipped before its reduction, or None.

        A gradient from the last step that was rewritten and then accumulated into counts too, since
        its reduced and local parts cannot be told apart.
        """
        unclear = (record for record in self._rewritten if record.passes)
        return next(itertools.chain(self._clipped, unclear), self.local)


class Snapshot:
    """Remembers the identity and the version counter of each gradient.

    With `has_values` it also keeps a digest of the values, which reveals a write through `.data`.
    """

    def __init__(self, records: Sequence[GradientRecord], has_values: bool) -> None:
        gradients = gradients_of(records)
        self._records = [record for record, each in zip(records, gradients) if each is not None]
        gradients = [each for each in gradients if each is not None]
        self._seen, self._versions = list(map(weakref.ref, gradients)), versions_of(gradients)
        self._digests = _Digests(gradients) if has_values else None

    def find_writes(self) -> list[bool]:
        """Return whether each gradient was replaced or written to, except through `.data`."""
        gradients = gradients_of(self._records)
        seen = zip(gradients, self._seen, versions_of(gradients), self._versions)
        return [each is None or each is not old() or now != then for each, old, now, then in seen]

    def compare(
        self, counts_any_write: bool = False
    ) -> tuple[list[GradientRecord], list[GradientRecord]]:
        """Return the records whose gradients were zeroed, and those that changed in another way."""
        writes = self.find_writes()
        if self._digests is None and not any(writes):
            return [], []
        digests = _Digests(gradients_of(self._records)).read()
        former = digests if self._digests is None else self._digests.read()
        counts_any_write |= self._digests is None
        zeroed: list[GradientRecord] = []
        edited: list[GradientRecord] = []
        for record, was_written, old, new in zip(self._records, writes, former, digests):
            if new != old or (was_written and (counts_any_write or not new)):
                # On the CPU, negative zeros have a checksum that is not 0.
                is_zero = not new or (
                    record.parameter.is_cpu and are_all_zero([record.parameter.grad])
                )
                (zeroed if is_zero else edited).append(record)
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
