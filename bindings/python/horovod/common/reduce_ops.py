"""The reduce operations. The values are those of `hvd_reduce_op` in hvd.h."""

from __future__ import annotations

import warnings

from horovod.common.process_sets import ProcessSet, place_in

Average = 0
"""The mean over the ranks. It is the default of every reduction."""
Sum = 1
"""The sum over the ranks."""
Adasum = 2
"""Adaptive summation, which adds orthogonal tensors and averages parallel ones."""
Min = 3
"""The minimum over the ranks, element by element."""
Max = 4
"""The maximum over the ranks, element by element."""
Product = 5
"""The product over the ranks, element by element."""


def choose_op(op: int | None, average: bool | None = None) -> int:
    """Return the reduce operation that the arguments `op` and (deprecated) `average` select."""
    if average is not None:
        if op is not None:
            raise ValueError("The op parameter supersedes average; pass only op")
        warnings.warn(
            "average= is deprecated; pass op=hvd.Average or op=hvd.Sum",
            DeprecationWarning,
            stacklevel=3,
        )
        return Average if average else Sum
    return Average if op is None else op


def check_adasum(process_set: ProcessSet, is_on_gpu: bool) -> None:
    """Raise NotImplementedError unless `Adasum` can run in this set."""
    _, size = place_in(process_set)
    if process_set.process_set_id != 0:
        raise NotImplementedError("Adasum works only in the global process set")
    # On GPUs the number of hosts must be a power of 2, which the library checks.
    if not is_on_gpu and size & (size - 1):
        raise NotImplementedError(f"Adasum needs a power of 2 of ranks, but there are {size}")
