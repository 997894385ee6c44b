"""Lets backward compute large CPU gradients in shared memory, where the host's ranks sum them.

The extension gives PyTorch an allocator that takes blocks from a pool whenever backward asks for
the size of such a gradient. So `.grad` is an ordinary tensor that owns its memory, nothing is
copied, and a block is used again only after its tensor has been freed.
"""

from __future__ import annotations

import array
import functools
import itertools
import os
import weakref
from typing import Iterable

from torch import Tensor

from horovod import _native
from horovod.torch.internals import find_cpu_allocator

_VARIABLE = "HOROVOD_SHARED_GRADIENTS"
_ON, _OFF = ("1", "true", "on", "yes"), ("0", "false", "off", "no")
# Smaller gradients are copied about as quickly, and malloc reuses their memory.
_SMALLEST_BYTES = 128 << 10
# A gradient that is added to another, or computed in a temporary first, needs more blocks. They
# are kept during `step` too, so large ones are left to malloc.
_TEMPORARIES, _MOST_TEMPORARY_BYTES = 2, 32 << 20

_serials = itertools.count()
_claims: dict[int, tuple[list[int], int]] = {}  # The sizes and the limit of each GradientMemory.


class GradientMemory:
    """One optimizer's claim on the pool, which lasts until this object is freed."""

    def __init__(self) -> None:
        self._serial = next(_serials)
        weakref.finalize(self, _withdraw, self._serial).atexit = False

    def claim(self, parameters: Iterable[Tensor], most_bytes: int | None = None) -> None:
        """Ask for memory for the gradients of these parameters, of which `most_bytes` are alive."""
        sizes = [each.numel() * each.element_size() for each in parameters if each.is_cpu]
        sizes = [size for size in sizes if size >= _SMALLEST_BYTES]
        if not (sizes and _install_allocator()):
            _withdraw(self._serial)
            return
        alive = sum(sizes) if most_bytes is None else min(sum(sizes), most_bytes + max(sizes))
        _claims[self._serial] = sizes, alive + min(_TEMPORARIES * max(sizes), _MOST_TEMPORARY_BYTES)
        _reset_pool()


def is_shared(gradient: Tensor) -> bool:
    """Return whether the memory of a dense gradient goes back to the pool when it is freed."""
    return _native.is_shared_gradient(gradient.data_ptr())


@functools.lru_cache(maxsize=None)
def _install_allocator() -> bool:
    choice = os.environ.get(_VARIABLE) or "1"
    if choice.lower() not in _ON + _OFF:
        raise ValueError(f"{_VARIABLE}='{choice}' must be 1/0, true/false, on/off or yes/no")
    found = find_cpu_allocator() if choice.lower() in _ON else None
    return found is not None and _native.install_torch_allocator(*found)


def _withdraw(serial: int) -> None:
    if _claims.pop(serial, None) is not None:
        _reset_pool()


def _reset_pool() -> None:
    claims = list(_claims.values())
    sizes = array.array("Q", [size for sizes, _ in claims for size in sizes])
    _native.share_gradients(sizes.tobytes(), sum(limit for _, limit in claims))
