"""GPU helpers for every framework. They have no effect without a GPU."""

import os
import sys

from horovod import _native


def offer_nccl_wheels() -> None:
    """Tell the library where this interpreter's `nvidia-nccl` wheels are."""
    for entry in sys.path:
        folder = os.path.join(str(entry), "nvidia", "nccl", "lib")
        if os.path.isdir(folder):
            _native.add_nccl_folder(os.fsencode(os.path.abspath(folder)))


def confirm_gpu_results() -> None:
    """Wait until the GPUs have really run all operations that were reported as finished.

    With HOROVOD_ENABLE_ASYNC_COMPLETION=1, an operation counts as finished once it is queued.

    Raises:
        HorovodInternalError: The job failed meanwhile, so their outputs may be garbage.
    """
    if _native.is_initialized():
        _native.gpu_synchronize()
