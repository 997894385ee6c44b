"""The exchange of gradients that the optimizer and the trainer share."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

from horovod.common.compression import Compressor, NoneCompressor
from horovod.common.gradient_options import check_predivide_factor, cut_into_groups
from horovod.common.process_sets import ProcessSet, place_in
from horovod.common.reduce_ops import Average
from horovod.mxnet.arrays import NDArray, copy, handling_arrays
from horovod.mxnet.collectives import grouped_allreduce


class Exchange(NamedTuple):
    """How gradients are combined, and among whom."""

    op: int
    prescale: float
    postscale: float
    num_groups: int
    process_set: ProcessSet
    compression: Compressor = NoneCompressor
    prefix: str = ""

    @property
    def has_peers(self) -> bool:
        """Whether there is anything to exchange. A rank outside the set trains on its own."""
        return place_in(self.process_set)[1] > 1 and bool(self.process_set.included())

    def reduce(self, gradients: Mapping[Any, NDArray]) -> None:
        """Overwrite each with the result, the first most urgently. Ranks match them by key."""
        keys = list(gradients)
        if not keys or not self.has_peers:
            return
        for position, group in enumerate(cut_into_groups(keys, self.num_groups or len(keys))):
            pairs = [self.compression.compress(gradients[key]) for key in group]
            results = grouped_allreduce(
                [compressed for compressed, _ in pairs],
                name=f"{self.prefix}gradient {group[0]}",
                priority=-position,
                prescale_factor=self.prescale,
                postscale_factor=self.postscale,
                process_set=self.process_set,
                op=self.op,
            )
            with handling_arrays():
                for key, result, (_, context) in zip(group, results, pairs):
                    copy(self.compression.decompress(result, context), gradients[key])


def check_options(gradient_predivide_factor: float, num_groups: int) -> None:
    """Raise ValueError unless both make sense."""
    check_predivide_factor(gradient_predivide_factor, Average)
    if not isinstance(num_groups, int) or num_groups < 0:
        raise ValueError(f"num_groups must be 0 or a positive integer, not {num_groups!r}")
