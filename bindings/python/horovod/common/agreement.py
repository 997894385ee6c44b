"""Combines a few booleans from all ranks with a logical OR, in one small allreduce."""

from __future__ import annotations

from array import array

from horovod import _native
from horovod.common.objects import as_buffer
from horovod.common.reduce_ops import Max


def on_any_rank(question: str, *answers: bool) -> list[bool]:
    """Return, for each answer, whether it is true on any rank. This also acts as a barrier.

    Before `init`, the answers are returned unchanged.
    """
    flags = array("B", answers)
    if _native.is_initialized():
        _native.allreduce((as_buffer(flags),), None, "elastic", question, 0, Max, 1.0, 1.0)
    return list(map(bool, flags))
