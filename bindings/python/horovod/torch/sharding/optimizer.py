"""Checks the arguments of ShardedOptimizer, and puts its stage together."""

from __future__ import annotations

from typing import Iterable, Sequence, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from horovod.common.life_cycle import is_elastic
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.common.reduce_ops import Adasum, Average, Sum
from horovod.torch.compression import Compression, Compressor
from horovod.torch.gradients.transfer import Reduction
from horovod.torch.optimizer import read_options
from horovod.torch.optimizer_mixin import distribute
from horovod.torch.sharding import elementwise
from horovod.torch.sharding.base import ShardedBase
from horovod.torch.sharding.shards import Storage
from horovod.torch.sharding.stage_one import ShardedState
from horovod.torch.sharding.stage_two import ShardedGradients


def ShardedOptimizer(  # noqa: N802
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Compressor = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | Sequence[Sequence[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
    *,
    stage: int = 1,
    master_weights: bool = True,
    offload: bool = False,
    bucket_bytes: int = 8 << 20,
    elastic_copies: int = 1,
    check_elementwise: bool = True,
) -> ShardedBase:
    """Return an optimizer like that of `DistributedOptimizer`, whose state the ranks divide.

    The first ten arguments are those of `DistributedOptimizer`. Use only the result from here on.

    Args:
        stage: 1 divides the state. 2 divides the gradients too, and frees each `.grad` in backward.
        master_weights: Update 16-bit weights through float32 copies, with a float32 state.
        offload: For weights on a GPU, keep the state and run the update on the host.
        bucket_bytes: At stage 2, how many bytes of gradients go into one operation.
        elastic_copies: On how many other hosts a commit of an elastic job keeps each rank's part.
        check_elementwise: Try out an optimizer that is not one of PyTorch's, and refuse it if it
            needs whole tensors.

    Raises:
        ValueError: The optimizer needs whole tensors, or an argument is invalid.
    """
    for name, value in ("bucket_bytes", bucket_bytes), ("elastic_copies", elastic_copies):
        if not isinstance(value, int) or value < 0:
            raise ValueError(f"{name} must be a whole number, and not negative, but is {value!r}")
    if stage not in (1, 2):
        raise ValueError(f"stage is {stage!r}, but must be 1 or 2. FSDP2 on 'hvd' gives stage 3")
    if stage == 2 and compression not in (Compression.none, Compression.fp16, Compression.bf16):
        raise ValueError("Stage 2 takes only hvd.Compression's own, which keep a tensor's shape")
    if op == Adasum or (stage == 2 and op not in (Average, Sum)):
        raise ValueError(f"At stage {stage}, op={op} cannot be used; pass hvd.Average or hvd.Sum")
    names, reduction = read_options(
        optimizer,
        named_parameters,
        Reduction(compression, op, gradient_predivide_factor, sparse_as_dense, process_set),
        backward_passes_per_step,
        num_groups,
        groups,
    )
    if is_elastic() and process_set is not global_process_set:
        raise ValueError("In an elastic job, ShardedOptimizer works only in the global process set")
    if check_elementwise:
        first = next(each for group in optimizer.param_groups for each in group["params"])
        elementwise.check_elementwise(optimizer, torch.device("cpu") if offload else first.device)

    storage = Storage(bool(offload), bool(master_weights))
    if stage == 2 and process_set.included():
        sharded = ShardedGradients(optimizer, storage, process_set, elastic_copies)
        sharded._attach(reduction, names, bucket_bytes)
        sharded.backward_passes_per_step = backward_passes_per_step
        return sharded
    undistributed = ShardedState(optimizer, storage, process_set, elastic_copies)
    return cast(ShardedBase, distribute(undistributed, names, reduction, backward_passes_per_step))
