"""Gives the library its GPU memory from PyTorch's allocator, whose cache may hold all the rest."""

from __future__ import annotations

import atexit
import threading

import torch
from torch import Tensor

from horovod import _native
from horovod.common.life_cycle import shutdown

_DTYPE_NAMES = {code: name for name, code in _native.DTYPES.items()}

_thread: threading.Thread | None = None
_lock = threading.Lock()


def serve() -> None:
    """Start the thread that answers the library's requests, unless it has been started."""
    global _thread  # noqa: PLW0603
    if _thread is not None:
        return
    with _lock:
        if _thread is None:
            thread = threading.Thread(
                target=_native.serve_gpu_memory,
                args=(_allocate, _release),
                name="hvd-gpu-memory",
                daemon=True,
            )
            thread.start()
            _native.offer_gpu_memory()
            _thread = thread


def _allocate(device: int, stream: int, shape: list[int], dtype: int) -> tuple[Tensor, int]:
    # The allocator caches blocks for each stream, and the caller's is the one that has some.
    # This thread never goes back to its first device, where that would make a context.
    torch.cuda.set_device(device)
    torch.cuda.set_stream(_stream_of(device, stream))
    tensor = torch.empty(shape, dtype=getattr(torch, _DTYPE_NAMES[dtype]), device=device)
    return tensor, tensor.data_ptr()


def _release(tensor: Tensor, stream: int) -> None:
    torch.cuda.set_device(tensor.device)
    tensor.record_stream(_stream_of(tensor.get_device(), stream))


def _stream_of(device: int, handle: int) -> torch.cuda.Stream:
    if handle == 0:
        return torch.cuda.default_stream(device)
    return torch.cuda.ExternalStream(handle, device=device)


# Python would end the thread wherever it is, and inside PyTorch that aborts the process.
@atexit.register
def _stop() -> None:
    if _thread is not None and _thread.is_alive():
        shutdown()  # Operations that the ranks have agreed on may still need memory.
        _native.withdraw_gpu_memory()
        _thread.join()
