"""Finds the Keras that is in use: there may be two in a process, `keras` and `tf_keras`."""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any

PACKAGES = ("keras", "tf_keras")

# The same rule as that of tf.keras.
_is_legacy = os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True")
keras: Any = importlib.import_module("tf_keras" if _is_legacy else "keras")


def package_of(cls: type) -> str:
    """Return the name of the top-level package that defines a class."""
    return cls.__module__.partition(".")[0]


def keras_of(value: object) -> Any:
    """Return the Keras that a layer or an optimizer comes from, or None for any other value."""
    packages = map(package_of, reversed(type(value).__mro__))
    return next((sys.modules[name] for name in packages if name in PACKAGES), None)


def is_keras_3(library: Any) -> bool:
    """Return whether a result of `keras_of` is Keras 3."""
    return hasattr(library, "ops")
