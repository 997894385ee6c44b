"""The arguments of a distributed optimizer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from horovod.common.compression import NoneCompressor
from horovod.common.gradient_options import check_passes, check_predivide_factor
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.common.reduce_ops import Average, Sum


@dataclass(frozen=True, eq=False)
class Settings:
    """See `DistributedOptimizer`. `groups` is a result of `read_groups`."""

    name: str | None = None
    device_dense: str = ""
    device_sparse: str = ""
    compression: Any = NoneCompressor
    sparse_as_dense: bool = False
    gradient_predivide_factor: float = 1.0
    op: int = Average
    backward_passes_per_step: int = 1
    average_aggregated_gradients: bool = False
    groups: Any = None
    process_set: ProcessSet = global_process_set
    scale_local_gradients: bool = True

    def __post_init__(self) -> None:
        if self.op not in (Average, Sum):
            raise ValueError(
                f"For a Keras optimizer, op must be hvd.Average or hvd.Sum, not {self.op!r}"
            )
        check_passes(self.backward_passes_per_step)
        check_predivide_factor(self.gradient_predivide_factor, self.op)
