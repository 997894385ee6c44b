"""The step protocol for Adasum and the 1-bit optimizers, whose gradients are never reduced.

Under Adasum each rank steps with its own gradients, and the ranks then combine the changes of their
weights.
"""

from __future__ import annotations

import contextlib
import itertools
from typing import Callable, Container, Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer

from horovod.common.process_sets import ProcessSet
from horovod.common.reduce_ops import Adasum
from horovod.common.steps import Agreement, Situation
from horovod.common.waiting import synchronize_all
from horovod.torch.collectives.allreduce import allreduce_async_
from horovod.torch.compression import Compressor
from horovod.torch.gradients.edits import Snapshot
from horovod.torch.gradients.record import GradientRecord, are_all_zero, gradients_of
from horovod.torch.gradients.watcher import GradientWatcher, Overflows, share_overflow
from horovod.torch.internals import values_of

_PROBES_ON_GPU = 2


class LocalGradients(GradientWatcher):
    """Detects when this rank discards gradients, and reports that in the next header."""

    has_reduced = is_reducing = False
    _watches_each_gradient = False

    def __init__(
        self,
        optimizer: Optimizer,
        names: dict[Tensor, str],
        process_set: ProcessSet,
        passes: int = 1,
    ) -> None:
        super().__init__(optimizer, names, process_set, passes)
        self._last: GradientRecord | None = (
            None  # Any record that has received a gradient in this step.
        )
        self._had_values: list[object] = []
        self._first: tuple[GradientRecord, Snapshot, bool]

    def agree(
        self, flag: bool = False, used: Container[int] = (), checksum: int = 0
    ) -> tuple[bool, list[GradientRecord], bool]:
        """Exchange a header, and raise on all ranks unless they are at the same step.

        Returns:
            Whether any rank has set `flag`; the records of the parameters whose ids any rank has in
                `used`; and whether all ranks have the same `checksum`.
        """
        self.enter()
        self._notice_drop()
        codes = [checksum, -checksum, *(id(record.parameter) in used for record in self.records)]
        if not self.has_peers:
            return flag, list(itertools.compress(self.records, codes[2:])), True
        while (agreement := self._exchange(flag, codes, Situation.WAITING)).is_any_blocked:
            pass
        self._compare_replicas()
        most, least, *are_used = agreement.codes
        return (
            bool(agreement.flags[0]),
            [*itertools.compress(self.records, are_used)],
            most == -least,
        )

    def synchronize(self, is_stepping: bool = False) -> None:
        """Do the bookkeeping of a call on the optimizer. There is nothing to reduce."""
        self.enter()

    def unscale(self, look: Callable[[], Overflows], zero: Tensor) -> Overflows:
        """Let GradScaler find an overflow on all ranks, or on none."""
        self.enter()
        self._notice_drop()
        overflows = look()
        if not self.has_peers:
            return overflows
        has_overflow = self.agree(any(overflows.values()))[0]
        if has_overflow:  # All ranks will skip this step, even one that had no gradients.
            self._forget_gradients()
        return share_overflow(overflows, zero, has_overflow)

    def discard(self) -> None:
        """Restart the step, since the gradients are about to be zeroed."""
        self.enter()
        # Count the drop only if no header was sent. Otherwise the count of rounds reveals it.
        if self._last is not None and not self._protocol.rounds:
            self._count_drop()
        self._forget_gradients()

    def abandon(self) -> None:
        """Forget the current step without telling the other ranks, since the job is ending."""
        super().abandon()
        self._forget_gradients()

    def _exchange(self, flag: bool, codes: list[int], situation: Situation) -> Agreement:
        agreement = self._protocol.receive(self._protocol.send([flag], codes, situation))
        if agreement.error is not None:
            self._forget_gradients()
            raise agreement.error
        return agreement

    def _serve(self) -> None:
        self.refresh()
        self._notice_drop()
        self._exchange(False, [0] * (2 + len(self.records)), Situation.BLOCKED)

    def _forget_gradients(self) -> None:
        self._last, self._had_values, self._protocol.rounds = None, [], 0

    def _after_step(self) -> None:
        self._forget_gradients()

    def _notice_drop(self) -> None:
        """Detect that the gradients were zeroed without the optimizer's `zero_grad`."""
        if self._last is None or not are_all_zero(s.parameter.grad for s in self._by_size):
            return
        # Zeros alone prove nothing: a pass may produce them, as from a loss that is multiplied by
        # 0.
        if self._last.parameter.grad is None or any(self._had_values):
            self.discard()

    def _begin_pass(self, first: GradientRecord) -> None:
        self.refresh()
        self._notice_drop()
        self._first = first, Snapshot([first], has_values=False), first.parameter.grad is None

    def _end_pass(self) -> None:
        first, snapshot, was_absent = self._first
        # `torch.autograd.grad` runs a pass too, but does not accumulate into `.grad`.
        if first.parameter.grad is not None and (was_absent or any(snapshot.find_writes())):
            self._last = first
        gradients = [each for each in gradients_of(self._by_size) if each is not None]
        # On a GPU, only queue the check for a few gradients. It is read if all are zero later.
        on_gpus = itertools.islice((each for each in gradients if not each.is_cpu), _PROBES_ON_GPU)
        self._had_values = [not are_all_zero(each for each in gradients if each.is_cpu)]
        self._had_values += [values_of(each).any() for each in on_gpus]


@contextlib.contextmanager
def combining_changes(gradients: LocalGradients, compression: Compressor) -> Iterator[None]:
    """Replace the weight changes made in this context by their Adasum over all ranks."""
    # The optimizer also steps a frozen parameter that still has an old gradient.
    parameters = (record.parameter for record in gradients.records)
    used = {id(each) for each in parameters if each.requires_grad or each.grad is not None}
    _, records, _ = gradients.agree(used=used)
    with torch.no_grad():
        starts = [record.parameter.clone() for record in records]
    yield
    with torch.no_grad():
        changes = [compression.compress(s.parameter - start) for s, start in zip(records, starts)]
        handles = []
        try:
            for record, (change, _) in zip(records, changes):
                handles.append(allreduce_async_(change, None, record.name, Adasum))
            synchronize_all(handles)
        except BaseException:
            for record, start in zip(
                records, starts
            ):  # Undo the step, so that the ranks stay equal.
                record.parameter.copy_(start)
            raise
        for record, start, (change, context) in zip(records, starts, changes):
            torch.add(start, compression.decompress(change, context), out=record.parameter)
