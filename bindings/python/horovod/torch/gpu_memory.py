"""Allocates the library's GPU memory through PyTorch, whose cache may hold all free memory."""

from __future__ import annotations

import atexit
import contextlib
import threading

import torch
from torch import Tensor

from horovod import _native
from horovod.common.life_cycle import shutdown

_DTYPE_NAMES = {code: name for name, code in _native.DTYPES.items()}

_thread: threading.Thread | None = None
_lock = threading.Lock()


def serve() -> None:
    """Start the thread that serves the library's allocation requests, if it is not running."""
    global _thread  # noqa: PLW0603
    if _thread is not None:
        return
    with _lock:
        if _thread is None:
            thread = threading.Thread(
                target=_native.serve_gpu_memory,
                args=(_allocate,),
                name="hvd-gpu-memory",
                daemon=True,
            )
            thread.start()
            _native.offer_gpu_memory()
            _thread = thread


def _allocate(
    device: int, handle: int, callers_handle: int, shape: list[int], code: int
) -> tuple[Tensor, int]:
    # Do not restore the previous device afterwards: that would create a CUDA context on it.
    torch.cuda.set_device(device)
    ours, callers = stream_of(device, handle), stream_of(device, callers_handle)
    is_result = callers_handle != handle

    def make(stream: torch.cuda.Stream) -> Tensor:
        torch.cuda.set_stream(stream)
        return torch.empty(shape, dtype=getattr(torch, _DTYPE_NAMES[code]), device=device)

    # Prefer the library's stream, so that the operation need not wait for the caller's later
    # kernels.
    with contextlib.suppress(torch.cuda.OutOfMemoryError):
        tensor = make(ours)
        if is_result:
            tensor.record_stream(callers)
        return tensor, tensor.data_ptr()
    # Out of memory. The free part of a partly used block is available only to the stream that the
    # block was allocated on, so try the caller's stream.
    lender = callers if is_result else torch.cuda.default_stream(device)
    tensor = make(lender)
    tensor.record_stream(ours)
    ours.wait_stream(lender)
    return tensor, tensor.data_ptr()


def stream_of(device: int, handle: int) -> torch.cuda.Stream:
    """Return PyTorch's stream object for a raw CUDA stream."""
    if handle == 0:
        return torch.cuda.default_stream(device)
    return torch.cuda.ExternalStream(handle, device=device)


# Stop the thread before Python kills it at exit, which aborts the process if it is inside PyTorch.
@atexit.register
def _stop() -> None:
    if _thread is not None and _thread.is_alive():
        shutdown()  # Operations that the ranks have agreed on may still need memory.
        _native.withdraw_gpu_memory()
        _thread.join()
