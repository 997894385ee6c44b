"""One adapter for each framework that Keras runs on. Only the one in use is imported."""

from __future__ import annotations

import importlib

from horovod._keras.backends.interface import Backend
from horovod._keras.library import keras

_name = keras.backend.backend()
if _name not in ("tensorflow", "torch", "jax"):
    raise ImportError(
        f"Keras cannot train on '{_name}'; set KERAS_BACKEND to tensorflow, torch or jax"
    )
backend: Backend = importlib.import_module(f"{__name__}.{_name}").ADAPTER
