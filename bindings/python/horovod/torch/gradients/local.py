"""Keeps ranks in step whose gradients stay their own: under Adasum and the 1-bit optimizers."""

from __future__ import annotations

import itertools
from typing import Callable, Container

from torch import Tensor
from torch.optim import Optimizer

from horovod.common.process_sets import ProcessSet
from horovod.torch.gradients.edits import Snapshot
from horovod.torch.gradients.slot import Slot, are_all_zero
from horovod.torch.gradients.watcher import GradientWatcher, Overflows, share_overflow


class LocalGradients(GradientWatcher):
    """Notices when this rank drops gradients, so that the next header can tell the others."""

    has_reduced = is_reducing = False

    def __init__(
        self,
        optimizer: Optimizer,
        names: dict[Tensor, str],
        process_set: ProcessSet,
        passes: int = 1,
    ) -> None:
        super().__init__(optimizer, names, process_set, passes)
        self._has_gradients = self._was_nonzero = False
        self._snapshot: Snapshot | None = None

    def agree(
        self, flag: bool = False, used: Container[Tensor] = (), checksum: int = 0
    ) -> tuple[bool, list[Slot], bool]:
        """Exchange a header, and raise on all ranks unless they are at the same step.

        Returns:
            Whether any rank has set `flag`, the slots whose parameters any rank has `used`, and
            whether all have the same `checksum`.
        """
        self.enter()
        self._notice_drop()
        codes = [checksum, -checksum, *(slot.parameter in used for slot in self.slots)]
        if not self.has_peers:
            return flag, list(itertools.compress(self.slots, codes[2:])), True
        agreement = self._protocol.receive(self._protocol.send([flag], codes, is_on_demand=False))
        if agreement.error is not None:
            self._forget_gradients()
            raise agreement.error
        self._compare_replicas()
        most, least, *are_used = agreement.codes
        return bool(agreement.flags[0]), [*itertools.compress(self.slots, are_used)], most == -least

    def synchronize(self, is_stepping: bool = False) -> None:
        """Reduce nothing."""
        self.enter()

    def unscale(self, look: Callable[[], Overflows], zero: Tensor) -> Overflows:
        """Let GradScaler find an overflow on all ranks, or on none."""
        self.enter()
        self._notice_drop()
        overflows = look()
        if not self.has_peers:
            return overflows
        has_overflow = self.agree(any(overflows.values()))[0]
        if has_overflow:  # All ranks will skip this step, also one that had nothing to drop.
            self._forget_gradients()
        return share_overflow(overflows, zero, has_overflow)

    def discard(self) -> None:
        """Begin the step anew, since the gradients are about to be zeroed."""
        self.enter()
        # After a header all ranks have heard of them, and the count of rounds shows who drops them.
        self._protocol.dropped += self._has_gradients and not self._protocol.rounds
        self._forget_gradients()

    def abandon(self) -> None:
        """As in the base class."""
        super().abandon()
        self._forget_gradients()

    def _forget_gradients(self) -> None:
        self._has_gradients, self._snapshot, self._protocol.rounds = False, None, 0

    def _after_step(self) -> None:
        self._forget_gradients()

    def _notice_drop(self) -> None:
        """Count zeroing by other means than the optimizer's `zero_grad`."""
        snapshot = self._snapshot
        could_show = snapshot is not None and (self._was_nonzero or any(snapshot.find_changes()))
        if could_show and are_all_zero(slot.parameter.grad for slot in self._by_size):
            self.discard()

    def _begin_pass(self) -> None:
        self.cover()
        self._notice_drop()

    def _on_gradient(self, slot: Slot) -> None:
        self._has_gradients = True

    def _end_pass(self) -> None:
        if self._has_gradients:
            self._snapshot = Snapshot(self.slots, has_values=False)
            # This shows zeroing through `.data`. It is left out where it would wait for a GPU.
            on_cpu = (slot.parameter.grad for slot in self._by_size if slot.parameter.is_cpu)
            self._was_nonzero = not are_all_zero(on_cpu)
