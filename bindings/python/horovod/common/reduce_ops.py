"""The ways to combine tensors. The values are those of `hvd_reduce_op` in hvd.h."""

from __future__ import annotations

import warnings

Average = 0
Sum = 1
Adasum = 2
Min = 3
Max = 4
Product = 5


def choose_op(op: int | None, average: bool | None = None) -> int:
    """Return the reduction that a public function's `op` and deprecated `average` ask for."""
    if average is not None:
        if op is not None:
            raise ValueError("The op parameter supersedes average; pass only op")
        warnings.warn(
            "average= is deprecated; pass op=hvd.Average or op=hvd.Sum",
            DeprecationWarning,
            stacklevel=3,
        )
        return Average if average else Sum
    if op is None:
        return Average
    if op == Adasum:
        raise NotImplementedError("op=hvd.Adasum is not supported; use hvd.Average or hvd.Sum")
    return op
