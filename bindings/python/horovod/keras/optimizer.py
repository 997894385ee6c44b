"""`DistributedOptimizer`, with the order of arguments that `horovod.keras` has."""

from __future__ import annotations

from typing import Any

from horovod._keras.layers import is_variable, name_of
from horovod._keras.optimizer import wrapping
from horovod.common.compression import NoneCompressor
from horovod.common.gradient_options import read_groups
from horovod.common.reduce_ops import Average


def DistributedOptimizer(  # noqa: N802
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = NoneCompressor,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    num_groups: int = 0,
    groups: Any = None,
    **options: Any,
) -> Any:
    """Wrap a Keras optimizer so that it steps with the gradients of all ranks.

    See `horovod.tensorflow.keras.DistributedOptimizer` for the arguments. Here, these are passed as
    keywords: `backward_passes_per_step`, `average_aggregated_gradients`, `process_set` and
    `scale_local_gradients`.
    """
    return wrapping.DistributedOptimizer(
        optimizer,
        name,
        device_dense,
        device_sparse,
        compression,
        sparse_as_dense,
        gradient_predivide_factor,
        op,
        groups=read_groups(groups, num_groups, is_variable, name_of),
        **options,
    )
