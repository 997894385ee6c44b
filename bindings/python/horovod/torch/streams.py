"""Synchronizes the library's GPU work with PyTorch's streams and its caching allocator."""

from __future__ import annotations

import torch
from torch import Tensor

from horovod.torch import gpu_memory

# In a ROCm build, `is_cuda` is also true for AMD's GPUs.
_IS_FOR_NVIDIA = torch.version.hip is None


def is_on_gpu(tensor: Tensor) -> bool:
    """Return whether `tensor` is on a GPU that the library can use."""
    return tensor.is_cuda and _IS_FOR_NVIDIA


class ProducerStream:
    """The stream on which a GPU tensor is ready: the one that is current at construction."""

    def __init__(self, tensor: Tensor) -> None:
        self.device = tensor.get_device()
        self.stream = torch.cuda.current_stream(self.device)

    def sync_current_stream(self, *tensors: Tensor) -> None:
        """Make the current stream wait for this one, so that it can use `tensors`."""
        current = torch.cuda.current_stream(self.device)
        if current.cuda_stream != self.stream.cuda_stream:
            current.wait_stream(self.stream)
            for tensor in tensors:
                tensor.record_stream(current)


class GpuBufferGuard(ProducerStream):
    """Keeps an operation's GPU input and output allocated while the library uses them."""

    def __init__(self, source: Tensor, output: Tensor) -> None:
        super().__init__(source)
        gpu_memory.serve()
        # An alias, since the caller may point its tensor at other memory.
        self._tensors = (source.detach(),) if output is source else (source.detach(), output)
        # We hold the tensors until this stream has waited for the operation, so the allocator need
        # not know the library's stream. `record_stream` is free unless a tensor was allocated on
        # another stream.
        for tensor in self._tensors:
            tensor.record_stream(self.stream)

    def end(self) -> None:
        """Call this after a wait, which synchronizes only the stream that started the operation."""
        self.sync_current_stream(*self._tensors)
