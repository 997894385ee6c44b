"""Orders the library's work on a GPU against PyTorch's streams and its caching allocator."""

from __future__ import annotations

import torch
from torch import Tensor

from horovod.torch import gpu_memory

# A build for AMD's GPUs calls them CUDA too.
_IS_FOR_NVIDIA = torch.version.hip is None


def is_on_gpu(tensor: Tensor) -> bool:
    """Return whether `tensor` is on a GPU that the library can use."""
    return tensor.is_cuda and _IS_FOR_NVIDIA


class Origin:
    """The stream that is current where a tensor on a GPU is ready for use."""

    def __init__(self, tensor: Tensor) -> None:
        self.device = tensor.get_device()
        self.stream = torch.cuda.current_stream(self.device)

    def hand_over(self, *tensors: Tensor) -> None:
        """Let the stream that is current now use what this one has made ready."""
        current = torch.cuda.current_stream(self.device)
        if current.cuda_stream != self.stream.cuda_stream:
            current.wait_stream(self.stream)
            for tensor in tensors:
                tensor.record_stream(current)


class Loan(Origin):
    """Keeps the memory of an operation's input and output for as long as the library uses it."""

    def __init__(self, source: Tensor, output: Tensor) -> None:
        super().__init__(source)
        gpu_memory.serve()
        # An alias, since the caller may point its tensor at other memory.
        self._tensors = (source.detach(),) if output is source else (source.detach(), output)
        # We hold them until this stream is ordered after the operation, so the allocator need not
        # know the library's. This costs nothing unless the tensor was made on another stream.
        for tensor in self._tensors:
            tensor.record_stream(self.stream)

    def end(self) -> None:
        """Follow a wait, which has ordered only the stream that the operation was started on."""
        self.hand_over(*self._tensors)
