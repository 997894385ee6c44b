"""The installed Keras. Only the ranks import it, since a process can use just one backend."""

import importlib
import importlib.metadata
import os

from own_job import clean_environment

USES_TF_KERAS = os.environ.get("TF_USE_LEGACY_KERAS") == "1"
IS_KERAS_2 = USES_TF_KERAS or importlib.metadata.version("keras").startswith("2.")
# Keras 2 has the version of its TensorFlow. Beside `tf_keras`, this is that of Keras 3.
KERAS_VERSION = tuple(map(int, importlib.metadata.version("keras").split(".")[:2]))
HAS_XLA = KERAS_VERSION >= (2, 13)
BACKENDS = ["tensorflow"] if IS_KERAS_2 else ["tensorflow", "torch", "jax"]


class _Module:
    """Imports a module at its first use."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith(("_", "pytest")):  # What pytest and pickle look for.
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self._name), attribute)


_PUBLIC_NAMES = "keras" if KERAS_VERSION >= (2, 13) else "keras.api._v2.keras"  # As in tf.keras.
keras = _Module("tf_keras" if USES_TF_KERAS else _PUBLIC_NAMES)
hvd = _Module("horovod.keras")
hvd_tf = _Module("horovod.tensorflow")
hvd_tf_keras = _Module("horovod.tensorflow.keras")
jax = _Module("jax")
tf = _Module("tensorflow")
torch = _Module("torch")


def slow_except(backend):
    import pytest  # Not on the workers, which start sooner without it.

    return [
        pytest.param(each, marks=() if each == backend else pytest.mark.slow) for each in BACKENDS
    ]


def slow_with_xla(value):
    import pytest

    too_old = pytest.mark.skipif(not HAS_XLA, reason="This XLA cannot call Horovod")
    return pytest.param(value, marks=[pytest.mark.slow, too_old])


def environment_for(backend):
    return clean_environment(
        KERAS_BACKEND=backend,
        OMP_NUM_THREADS="1",
        TF_CPP_MIN_LOG_LEVEL="2",
        CUDA_VISIBLE_DEVICES="",
    )
