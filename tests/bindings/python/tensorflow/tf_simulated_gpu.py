"""Importing this gives TensorFlow the GPU of tests/gpu/tensorflow_device.cc."""

import ctypes
from pathlib import Path

import gpu_double
from tensorflow.python.framework.load_library import load_pluggable_device_library

_PATH = str(Path(gpu_double.PATH).with_name("libtensorflow_device.so"))
ctypes.CDLL("libtensorflow_framework.so.2", ctypes.RTLD_GLOBAL)
load_pluggable_device_library(_PATH)


def custom_call():
    """The function that XLA would call on a GPU, with its stream, buffers, text and status."""
    find = ctypes.CDLL(_PATH).find_custom_call
    find.restype, find.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    address = find(ctypes.CDLL("libtensorflow_cc.so.2")._handle)
    pointer = ctypes.c_void_p
    return ctypes.CFUNCTYPE(None, pointer, pointer, ctypes.c_char_p, ctypes.c_size_t, pointer)(
        address
    )
