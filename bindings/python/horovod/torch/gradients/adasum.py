"""Adasum in an optimizer: ranks step alone, and then combine the changes of their weights."""

from __future__ import annotations

import contextlib
import math
from typing import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.common.reduce_ops import Adasum, Max
from horovod.common.waiting import synchronize_all
from horovod.torch.collectives.allreduce import allreduce_, allreduce_async_
from horovod.torch.compression import Compressor


@contextlib.contextmanager
def combining_changes(names: Mapping[Tensor, str], compression: Compressor) -> Iterator[None]:
    """Replace what happens to the weights in this context by its Adasum over the ranks."""
    starts = {each: each.detach().clone() for each in names if each.requires_grad}
    yield
    changes, handles = [], []
    with torch.no_grad():
        try:
            for parameter, start in starts.items():
                change, context = compression.compress(parameter - start)
                changes.append((change, context))
                handles.append(allreduce_async_(change, None, names[parameter], Adasum))
        finally:
            for parameter, start in starts.items():  # So that a failure leaves the ranks equal.
                parameter.copy_(start)
            synchronize_all(handles)
        for parameter, (change, context) in zip(starts, changes):
            parameter.add_(compression.decompress(change, context))


def share_overflow(
    parameters: Iterable[Tensor], process_set: ProcessSet = global_process_set
) -> None:
    """If any rank has a gradient that is not finite, give each one, so that all skip the step."""
    gradients = [each.grad.detach() for each in parameters if each.grad is not None]
    values = [each._values() if each.is_sparse else each for each in gradients]
    are_finite = [
        each.isfinite().all() for each in values
    ]  # All queued before a GPU is waited for.
    has_overflow = torch.tensor(not all(are_finite), device="cpu")
    if allreduce_(has_overflow.byte(), name="gradient overflow", op=Max, process_set=process_set):
        for each in values:
            each.fill_(math.inf)
