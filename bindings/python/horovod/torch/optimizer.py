"""Makes any PyTorch optimizer step with the gradients of all ranks."""

from __future__ import annotations

from typing import Iterable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer, SparseAdam

from horovod.common.gradient_options import (
    check_op,
    check_passes,
    check_predivide_factor,
    read_groups,
)
from horovod.common.layout import size
from horovod.common.life_cycle import is_elastic
from horovod.common.process_sets import ProcessSet, global_process_set, id_of
from horovod.common.reduce_ops import (
    Adasum,
    Average,
    Max,
    Min,
    Product,
    check_adasum,
    choose_op,
)
from horovod.torch.compression import Compression, Compressor
from horovod.torch.gradients.transfer import Reduction
from horovod.torch.optimizer_mixin import DistributedMixin, distribute
from horovod.torch.parameter_names import read_names


def DistributedOptimizer(  # noqa: N802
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
) -> DistributedMixin:
    """Return an optimizer like `optimizer` that first reduces the gradients over all ranks.

    The gradients are reduced during backward, and are final when a step's last pass returns. The
    result is an instance of a subclass of `type(optimizer)`, and shares all its attributes.

    Args:
        optimizer: Any `torch.optim.Optimizer`. Call `step` on the result.
        named_parameters: Usually `model.named_parameters()`. Ranks match their parameters by
            these names, and errors show them.
        compression: Applied to each dense gradient for the reduction.
        backward_passes_per_step: How many backward passes are summed locally before a reduction.
        op: How the ranks' gradients are combined. With `Adasum` each rank steps with its own, and
            the changes of the weights are combined.
        gradient_predivide_factor: Gradients are divided by this before `Average` sums them, and
            multiplied by it afterwards.
        num_groups: Deprecated form of `groups`.
        groups: Lists of parameters, or a number of lists. It has no effect, since gradients are
            always reduced in groups.
        sparse_as_dense: Reduce sparse gradients as dense ones. `.grad` is sparse either way.
        process_set: The ranks that take part. On the others, the optimizer steps alone.
    """
    given = Reduction(compression, op, gradient_predivide_factor, sparse_as_dense, process_set)
    names, reduction = read_options(
        optimizer, named_parameters, given, backward_passes_per_step, num_groups, groups
    )
    return distribute(optimizer, names, reduction, backward_passes_per_step)


def read_options(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None,
    reduction: Reduction,
    backward_passes_per_step: int,
    num_groups: int,
    groups: int | Sequence[Sequence[Tensor]] | None,
) -> tuple[dict[Tensor, str], Reduction]:
    """Check the arguments of `DistributedOptimizer`, and return the names and the reduction."""
    _, op, gradient_predivide_factor, sparse_as_dense, process_set = reduction
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"Expected a torch.optim.Optimizer, not {type(optimizer).__name__}")
    if getattr(optimizer, "is_distributed", False):
        raise ValueError("This optimizer is distributed already; wrap it only once")
    size()  # Raises unless Horovod is initialized.
    if not is_elastic():  # There a new worker can register the set only once it trains.
        id_of(process_set)
    op = choose_op(op)
    check_passes(backward_passes_per_step)
    _check_op(op, optimizer, sparse_as_dense, process_set)
    check_predivide_factor(gradient_predivide_factor, op)
    names = read_names(optimizer, named_parameters)
    read_groups(groups, num_groups, torch.is_tensor, lambda each: names.get(each, "?"))
    return names, reduction._replace(op=op)


def _check_op(
    op: int, optimizer: Optimizer, sparse_as_dense: bool, process_set: ProcessSet
) -> None:
    check_op(op)
    if op == Adasum:
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        check_adasum(process_set, not all(each.is_cpu for each in parameters))
    if op in (Min, Max, Product) and isinstance(optimizer, SparseAdam) and not sparse_as_dense:
        raise NotImplementedError(
            "The gradients of SparseAdam are sparse, which needs op=hvd.Average or op=hvd.Sum; "
            "for another op, pass sparse_as_dense=True"
        )
