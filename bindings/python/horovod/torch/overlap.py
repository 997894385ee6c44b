"""Finds tensors that share memory, which an optimizer cannot update through separate copies."""

from __future__ import annotations

import functools
from typing import Iterable, NamedTuple

import torch
from torch import Tensor


class _Extent(NamedTuple):
    """The memory layout of a tensor in bytes. The last dimension runs over one element's bytes."""

    device: int
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def stop(self) -> int:
        return self.start + 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides))


def find_overlap(tensors: Iterable[Tensor]) -> list[int] | None:
    """Return the shape of a tensor that shares an element with another, or None."""
    return _find_overlap(
        tuple(
            (each.get_device(), each.data_ptr(), each.shape, each.stride(), each.element_size())
            for each in tensors
            if each.layout is torch.strided and each.numel()
        )
    )


@functools.lru_cache(maxsize=8)  # This is called at every step.
def _find_overlap(
    layouts: tuple[tuple[int, int, tuple[int, ...], tuple[int, ...], int], ...],
) -> list[int] | None:
    extents = sorted(
        _Extent(device, start, (*shape, width), (*(step * width for step in strides), 1))
        for device, start, shape, strides, width in layouts
    )
    runs: list[list[_Extent]] = []
    for each in extents:
        last = runs[-1] if runs else []
        if any(other.device == each.device and other.stop > each.start for other in last):
            last.append(each)
        else:
            runs.append([each])
    # Tensors may interleave without overlapping, as the columns of a matrix do. So mark each byte.
    for run in (each for each in runs if len(each) > 1):
        length = max(each.stop for each in run) - run[0].start
        is_taken = torch.zeros(length, dtype=torch.bool, device="cpu")
        for each in run:
            own = is_taken.as_strided(each.shape, each.strides, each.start - run[0].start)
            if own.any():
                return list(each.shape[:-1])
            own.fill_(True)
    return None
