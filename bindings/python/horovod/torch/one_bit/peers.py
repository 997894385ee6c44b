"""The ranks that train together, and what they tell each other without compression."""

from __future__ import annotations

from typing import Sequence

from torch import Tensor

from horovod.common.exceptions import PermanentHorovodInternalError
from horovod.common.layout import rank
from horovod.common.objects import allgather_object_in
from horovod.common.process_sets import ProcessSet
from horovod.common.reduce_ops import Average
from horovod.torch.collectives.grouped_allreduce import grouped_allreduce
from horovod.torch.one_bit.ownership import Place

PROGRESS_DIFFERS = (
    "The ranks' 1-bit optimizers differ in their parameters' sizes, in warmup_steps, or in the "
    "steps that they have taken. After loading a checkpoint on one rank, call "
    "hvd.broadcast_optimizer_state on all"
)


class Peers:
    """The members of a process set as they are now. A rank outside it trains alone."""

    def __init__(self, process_set: ProcessSet) -> None:
        # By its ranks alone: a new worker of an elastic job syncs before it can register the set.
        own, ranks = rank(), process_set.ranks or []
        self.process_set = process_set
        self.place = Place(ranks.index(own), len(ranks)) if own in ranks else Place(0, 1)
        self.is_alone = self.place.members == 1

    def check_progress(self, progress: object) -> None:
        """Raise on all members unless they give the same."""
        if not self.is_alone:
            first, *rest = allgather_object_in(self.process_set, progress, "one_bit.progress")
            if any(each != first for each in rest):
                raise PermanentHorovodInternalError(PROGRESS_DIFFERS)

    def average(self, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the exact means over the ranks."""
        if self.is_alone or not gradients:
            return gradients
        return grouped_allreduce(
            gradients, name="one_bit.warm_up", op=Average, process_set=self.process_set
        )
