"""The optimizers of this process that talk to other ranks, and so must hear of an elastic reset."""

from __future__ import annotations

import weakref
from typing import Protocol


class Resettable(Protocol):
    """What `horovod.torch.elastic.run` asks of such an optimizer."""

    def _abandon_step(self) -> None:
        """Give up on the operations in flight, since the job is about to be left."""

    def _start_afresh(self) -> None:
        """After the reset, be like the optimizer of a worker that has just started."""


_live: weakref.WeakValueDictionary[int, Resettable] = weakref.WeakValueDictionary()


def enlist(optimizer: Resettable) -> None:
    """Remember `optimizer` for as long as it lives."""
    _live[id(optimizer)] = optimizer


def live_optimizers() -> list[Resettable]:
    """Return them, oldest first."""
    return list(_live.values())
