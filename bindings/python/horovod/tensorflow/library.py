"""Loads our ops into TensorFlow. One build works with every supported version."""

from __future__ import annotations

import ctypes
import enum
import os
from typing import Any, Callable

import tensorflow as tf
from packaging.version import Version

from horovod import _native

OLDEST_TENSORFLOW = "2.8"
_PATH = os.path.join(os.path.dirname(_native.__file__), "libhvd_tensorflow.so")
_MINOR_VERSION = Version(tf.__version__).minor
_SWITCHES = {
    **dict.fromkeys(("1", "true", "on", "yes"), True),
    **dict.fromkeys(("0", "false", "off", "no"), False),
}
_REPLICA_CHECK = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_int64, ctypes.c_char_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_size_t
)
_replica_checks: list[Any] = []  # Never freed: a kernel may still be running an old callback.


class Request(enum.IntEnum):
    """When a node should request its next replica check. The values are those of step.h."""

    REGULAR = 0
    NEXT_STEP = 1
    NEVER = 2


_FAIL = 3


def set_replica_check(check: Callable[[int, str, int], Request]) -> None:
    """Have every `HorovodStep` call `check(key, name, run_count)` when any rank requests it.

    `check` runs on its own thread, and returns when the node should request it again. If it raises,
    the op fails with `FailedPreconditionError` and the exception's text, and the node stops
    requesting checks.
    """

    def call(key: int, name: bytes, run_count: int, error: int, capacity: int) -> int:
        try:
            return check(key, name.decode(), run_count)
        # ctypes would only print it, and return an arbitrary number.
        except BaseException as failure:
            text = (str(failure) or repr(failure)).encode(errors="replace")[:capacity]
            text = text.decode(errors="ignore").encode()  # The cut may have split a character.
            ctypes.memmove(error, text, len(text))
            return _FAIL

    _replica_checks.append(_REPLICA_CHECK(call))
    _plugin.hvd_tensorflow_set_replica_check(_replica_checks[-1])


def _read_staging() -> bool:
    text = os.environ.get("HOROVOD_TF_GPU_STAGING", "")
    if not text:  # Stage through the host by default on ROCm, which has no GPU backend.
        return bool(tf.sysconfig.get_build_info().get("is_rocm_build"))
    if text.strip().lower() not in _SWITCHES:
        raise ValueError(
            f"HOROVOD_TF_GPU_STAGING must be 1/0, true/false, on/off or yes/no, not {text!r}"
        )
    return _SWITCHES[text.strip().lower()]


def _load() -> tuple[Any, ctypes.CDLL]:
    if Version(tf.__version__) < Version(OLDEST_TENSORFLOW):
        raise ImportError(
            f"horovod.tensorflow needs TensorFlow {OLDEST_TENSORFLOW} or later, but this is "
            f"{tf.__version__}"
        )
    try:
        module = tf.load_op_library(_PATH)
    except tf.errors.OpError as error:
        raise ImportError(f"TensorFlow cannot load {_PATH}: {error.message}") from None
    plugin = ctypes.CDLL(_PATH)
    plugin.hvd_tensorflow_register_kernels.restype = ctypes.c_char_p
    refusal = plugin.hvd_tensorflow_register_kernels(STAGES_GPU_TENSORS, _MINOR_VERSION)
    if refusal is not None:
        raise ImportError(
            f"horovod.tensorflow cannot work with TensorFlow {tf.__version__}: {refusal.decode()}"
        )
    return module, plugin


STAGES_GPU_TENSORS = _read_staging()
ops, _plugin = _load()
# Earlier versions of XLA pass other arguments to a custom call.
HAS_CUSTOM_CALLS = _MINOR_VERSION >= 13 and bool(_plugin.hvd_tensorflow_register_custom_calls())
REACHES_VARIABLES = bool(_plugin.hvd_tensorflow_reaches_variables())
