"""The ranks that train together, and what they tell each other without compression."""

from __future__ import annotations

import zlib
from typing import Sequence

import torch
from torch import Tensor

from horovod.common.exceptions import PermanentHorovodInternalError
from horovod.common.layout import rank
from horovod.common.process_sets import ProcessSet
from horovod.common.reduce_ops import Average, Max
from horovod.torch.collectives.allreduce import allreduce_
from horovod.torch.collectives.grouped_allreduce import grouped_allreduce
from horovod.torch.one_bit.ownership import Place


class Peers:
    """The members of a process set as they are now. A rank outside it trains alone."""

    def __init__(self, process_set: ProcessSet) -> None:
        # By its ranks alone: a new worker of an elastic job syncs before it can register the set.
        own, ranks = rank(), process_set.ranks or []
        self.process_set = process_set
        self.place = Place(ranks.index(own), len(ranks)) if own in ranks else Place(0, 1)
        self.is_alone = self.place.members == 1

    def on_any(self, question: str, answers: Sequence[bool], progress: object) -> list[bool]:
        """Return whether each answer is true on any rank. All raise if `progress` differs."""
        if self.is_alone:
            return list(answers)
        digest = zlib.crc32(repr(progress).encode()).to_bytes(4, "little")
        # The greatest of the complements tells the least of the bytes.
        own = [*digest, *(255 - byte for byte in digest)]
        votes = torch.tensor([*own, *answers], dtype=torch.uint8, device="cpu")
        name = f"one_bit.{question}"
        greatest = allreduce_(votes, None, name, Max, process_set=self.process_set).tolist()
        if greatest[: len(own)] != own:
            raise PermanentHorovodInternalError(
                "The ranks' 1-bit optimizers differ in their parameters' sizes, in warmup_steps, "
                "or in the steps that they have taken. After loading a checkpoint on one rank, "
                "call hvd.broadcast_optimizer_state on all"
            )
        return list(map(bool, greatest[len(own) :]))

    def average(self, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the exact means over the ranks."""
        if self.is_alone or not gradients:
            return gradients
        return grouped_allreduce(
            gradients, name="one_bit.warm_up", op=Average, process_set=self.process_set
        )
