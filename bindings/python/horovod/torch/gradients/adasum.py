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
    parameters = (slot.parameter for slot in gradients.slots)
    used = {id(each) for each in parameters if each.requires_grad or each.grad is not None}
    _, slots, _ = gradients.agree(used=used)
    with torch.no_grad():
        starts = [slot.parameter.clone() for slot in slots]
    yield
    with torch.no_grad():
        changes = [compression.compress(s.parameter - start) for s, start in zip(slots, starts)]
        handles = []
        try:
            for slot, (change, _) in zip(slots, changes):
                handles.append(allreduce_async_(change, None, slot.name, Adasum))
            synchronize_all(handles)
        except BaseException:
            for slot, start in zip(slots, starts):  # So that a failure leaves the ranks equal.
                slot.parameter.copy_(start)
            raise
        for slot, start, (change, context) in zip(slots, starts, changes):
            torch.add(start, compression.decompress(change, context), out=slot.parameter)
