"""Loads our ops into TensorFlow. One build of them serves every version."""

from __future__ import annotations

import ctypes
import os
from typing import Any

import tensorflow as tf

from horovod import _native
from horovod.common.util import is_version_greater_equal_than

OLDEST_TENSORFLOW = "2.13"
_PATH = os.path.join(os.path.dirname(_native.__file__), "libhvd_tensorflow.so")
_SWITCHES = {
    **dict.fromkeys(("1", "true", "on", "yes"), True),
    **dict.fromkeys(("0", "false", "off", "no"), False),
}


def _read_staging() -> bool:
    text = os.environ.get("HOROVOD_TF_GPU_STAGING", "")
    if not text:  # Only NVIDIA's GPUs have a backend.
        return bool(tf.sysconfig.get_build_info().get("is_rocm_build"))
    if text.strip().lower() not in _SWITCHES:
        raise ValueError(
            f"HOROVOD_TF_GPU_STAGING must be 1/0, true/false, on/off or yes/no, not {text!r}"
        )
    return _SWITCHES[text.strip().lower()]


def _load() -> tuple[Any, ctypes.CDLL]:
    if not is_version_greater_equal_than(tf.__version__, f"{OLDEST_TENSORFLOW}.0"):
        raise ImportError(
            f"horovod.tensorflow needs TensorFlow {OLDEST_TENSORFLOW} or later, the first with "
            f"asynchronous kernels in its C API, but this is {tf.__version__}"
        )
    try:
        module = tf.load_op_library(_PATH)
    except tf.errors.OpError as error:
        raise ImportError(f"TensorFlow cannot load {_PATH}: {error.message}") from None
    plugin = ctypes.CDLL(_PATH)
    plugin.hvd_tensorflow_register_kernels.restype = ctypes.c_char_p
    refusal = plugin.hvd_tensorflow_register_kernels(STAGES_GPU_TENSORS)
    if refusal is not None:
        raise ImportError(
            f"horovod.tensorflow cannot work with TensorFlow {tf.__version__}: {refusal.decode()}"
        )
    return module, plugin


STAGES_GPU_TENSORS = _read_staging()
ops, _plugin = _load()
HAS_CUSTOM_CALLS = bool(_plugin.hvd_tensorflow_register_custom_calls())
REACHES_VARIABLES = bool(_plugin.hvd_tensorflow_reaches_variables())
