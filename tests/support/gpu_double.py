"""The simulated driver and NCCL of tests/gpu/double, for programs that need no PyTorch."""

import contextlib
import ctypes
import functools
import threading
from array import array
from ctypes import c_char_p, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path

from horovod import _native

HERE = Path(__file__).resolve().parent
PATH = str(HERE.parents[1] / "build/release/bin/libsimulated_gpu.so")
VARIABLES = {"HOROVOD_FORCE_CUDA": PATH, "HOROVOD_FORCE_NCCL": PATH}

_TRANSFER = None, c_void_p, c_void_p, c_size_t, c_void_p
_SIGNATURES = {
    "set_option": (None, c_char_p, c_int64),
    "reset": (None,),
    "counter": (c_int64, c_char_p),
    "reset_counters": (None,),
    "violation_count": (c_int32,),
    "violation": (c_char_p, c_int32),
    "create_stream": (c_void_p, c_int32),
    "wait_stream": (None, c_int32, c_void_p, c_void_p),
    "synchronize": (None, c_int32, c_void_p),
    "hold": (None, c_int32, c_void_p),
    "release": (None, c_int32, c_void_p),
    "allocate": (c_void_p, c_int32, c_size_t, c_void_p),
    "record_stream": (None, c_void_p, c_void_p),
    "free": (None, c_void_p),
    "write": _TRANSFER,
    "read": _TRANSFER,
    "copy": _TRANSFER,
}


class _Controls:
    """The functions of control.h, without their prefix."""

    @functools.cached_property
    def _library(self):
        return ctypes.CDLL(PATH)

    def __getattr__(self, name):
        if name not in _SIGNATURES:
            raise AttributeError(name)
        function = getattr(self._library, f"simgpu_{name}")
        function.restype, *function.argtypes = _SIGNATURES[name]
        setattr(self, name, function)
        return function

    def __reduce__(self):
        return "double"


double = _Controls()


def count(name):
    return double.counter(name.encode())


@contextlib.contextmanager
def holding(stream):
    """Work that is queued on a PyTorch stream in this context does not run until its end."""
    double.hold(stream.device_index, stream.cuda_stream)
    try:
        yield
    finally:
        double.release(stream.device_index, stream.cuda_stream)


@contextlib.contextmanager
def recording_violations():
    """Gives a list that has their texts at the end. They do not abort the process meanwhile."""
    violations = []
    double.set_option(b"record_only", 1)
    try:
        yield violations
        violations += [double.violation(each).decode() for each in range(double.violation_count())]
    finally:
        double.reset()


class Vector:
    """Floats on a GPU's default stream, which last as long as the process."""

    def __init__(self, device, values):
        host = array("f", values)
        self.device, self.length = device, len(host)
        self.address = double.allocate(device, 4 * len(host), None) or 0
        double.write(self.address, host.buffer_info()[0], 4 * len(host), None)

    def read(self):
        host = array("f", [0] * self.length)
        double.read(host.buffer_info()[0], self.address, 4 * self.length, None)
        return host.tolist()

    def run(self, operation, *details, output=None):
        """Blocks in an operation of the extension, and returns the vector with its result."""
        output = output or self
        layout = (self.length,), _native.DTYPES["float32"]
        buffer = (self, self.address, output.address, *layout, self.device, 0)
        _serve_results()
        results = getattr(_native, operation)((buffer,), None, operation, None, 0, *details)
        return results[0] if results else output


@functools.lru_cache(maxsize=None)
def _serve_results():
    """Scratch memory still comes from the driver, since we do not offer any."""

    def allocate(device, stream, callers_stream, shape, dtype):
        result = Vector(device, [0] * shape[0])
        double.wait_stream(device, stream, None)
        return result, result.address

    threading.Thread(target=_native.serve_gpu_memory, args=(allocate,), daemon=True).start()
