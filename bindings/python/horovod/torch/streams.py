"""Orders the library's work on a GPU against PyTorch's streams and its caching allocator."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from horovod import _native
from horovod.torch import cuda_calls


class Origin:
    """The stream that is current where a tensor on a GPU is ready for use."""

    def __init__(self, tensor: Tensor) -> None:
        device = cuda_calls.device_of(tensor)
        assert device is not None
        self.device = device
        self.stream = cuda_calls.current_stream(device)

    def hand_over(self, *tensors: Tensor) -> None:
        """Let the stream that is current now use what this one has made ready."""
        current = cuda_calls.current_stream(self.device)
        if current.cuda_stream != self.stream.cuda_stream:
            cuda_calls.make_wait(current, self.stream)
            for tensor in tensors:
                cuda_calls.record_use(tensor, current)


class Loan(Origin):
    """Keeps the memory of an operation's input and output for as long as the library uses it."""

    def __init__(self, source: Tensor, output: Tensor) -> None:
        super().__init__(source)
        # An alias, since the caller may point its tensor at other memory.
        self._tensors = (source.detach(),) if output is source else (source.detach(), output)
        for tensor in self._tensors:
            cuda_calls.record_use(tensor, _library_stream(self.device))

    def end(self) -> None:
        """Follow a wait, which has ordered only the stream that the operation was started on."""
        self.hand_over(*self._tensors)


def take_result(memory: object, device: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Move a result from the library's memory to PyTorch's, on the current stream."""
    tensor = cuda_calls.new_tensor(device, shape, dtype)
    stream = cuda_calls.current_stream(device)
    _native.move_gpu_result(memory, tensor.data_ptr(), stream.cuda_stream)
    return tensor


@functools.lru_cache(maxsize=None)
def _library_stream(device: int) -> Any:
    return cuda_calls.foreign_stream(device, _native.gpu_stream(device))
