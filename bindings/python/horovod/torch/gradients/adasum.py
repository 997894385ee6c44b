"""Adasum in an optimizer: ranks step alone, and then combine the changes of their weights."""

from __future__ import annotations

import contextlib
from typing import Iterator

import torch

from horovod.common.reduce_ops import Adasum
from horovod.common.waiting import synchronize_all
from horovod.torch.collectives.allreduce import allreduce_async_
from horovod.torch.compression import Compressor
from horovod.torch.gradients.local import LocalGradients


@contextlib.contextmanager
def combining_changes(gradients: LocalGradients, compression: Compressor) -> Iterator[None]:
    """Replace what happens to the weights in this context by its Adasum over the ranks."""
    # A frozen parameter is stepped too while it has a gradient from before.
    used = {each for each in gradients.names if each.requires_grad or each.grad is not None}
    _, slots, _ = gradients.agree(used=used)
    names = {slot.parameter: slot.name for slot in slots}
    starts = {each: each.detach().clone() for each in names}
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
