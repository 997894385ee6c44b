"""Runs PyTorch's real CUDA build on the simulated GPUs of tests/gpu/double.

    subprocess.run(command, env={**os.environ, **simulated_cuda.environment()})

The double is preloaded in place of the CUDA runtime, the driver and NCCL. PyTorch's allocator,
streams, events and copies are its own, and its kernels are computed on the CPU: see kernels.py.
It takes a build for CUDA 13, of PyTorch 2.11 or later.
"""

import os
from pathlib import Path

_HERE = Path(__file__).resolve().parent
LIBRARY = _HERE.parents[2] / "build/release/bin/libsimulated_gpu.so"


def environment(library=LIBRARY):
    """Returns the variables under which any Python program sees simulated GPUs.

    Its lists of paths go on with those of this process.
    """
    library = Path(library)
    if not library.exists():
        raise FileNotFoundError(f"There is no {library}. Build the CMake target simulated_gpu.")
    return {
        "HOROVOD_FORCE_CUDA": str(library),
        "HOROVOD_FORCE_NCCL": str(library),
        "LD_PRELOAD": _put_first(
            "LD_PRELOAD", library.with_name("libsimulated_nccl_for_pytorch.so"), library
        ),
        "LD_LIBRARY_PATH": _put_first("LD_LIBRARY_PATH", library.with_name("simulated_driver")),
        "PYTHONPATH": _put_first("PYTHONPATH", _HERE / "startup", _HERE.parent),
        # PyTorch would replace some of its kernels with ones that it compiles at run time.
        "TORCH_DISABLE_NATIVE_JIT": "1",
    }


def _put_first(variable, *paths):
    return os.pathsep.join(filter(None, (*map(str, paths), os.environ.get(variable))))
