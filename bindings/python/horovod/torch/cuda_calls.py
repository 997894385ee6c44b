"""Every stream, device and lifetime call that we make to PyTorch.

Tests replace these functions, so call them through the module, and keep decisions out of them.
"""

from __future__ import annotations

from typing import Any, ContextManager, Sequence

import torch
from torch import Tensor


def device_of(tensor: Tensor) -> int | None:
    """Return the index of the CUDA GPU that holds `tensor`, if one does."""
    # A build for AMD's GPUs calls them CUDA too.
    return tensor.get_device() if tensor.is_cuda and torch.version.hip is None else None


def current_stream(device: int) -> Any:
    """Return this thread's stream on a GPU. Its `cuda_stream` is the driver's handle."""
    return torch.cuda.current_stream(device)


def foreign_stream(device: int, handle: int) -> Any:
    """Return a stream that PyTorch has not made. The handle must not be that of the default one."""
    return torch.cuda.ExternalStream(handle, device=device)


def new_stream(device: int) -> Any:
    """Return another stream on a GPU."""
    return torch.cuda.Stream(device)


def using(stream: Any) -> ContextManager[object]:
    """Return a context in which `stream` is this thread's."""
    return torch.cuda.stream(stream)


def future(device: int) -> Any:
    """Return a future whose readers' streams wait for that of whoever completes it."""
    return torch.futures.Future(devices=[torch.device("cuda", device)])


def make_wait(stream: Any, other: Any) -> None:
    """Have what `stream` gets from now on run after all that `other` holds now."""
    stream.wait_stream(other)


def record_use(tensor: Tensor, stream: Any) -> None:
    """Once `tensor` is freed, keep its memory from reuse until `stream` has got that far."""
    tensor.record_stream(stream)


def new_tensor(device: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return an uninitialized tensor, for use on the current stream of a GPU."""
    return torch.empty(shape, dtype=dtype, device=torch.device("cuda", device))
