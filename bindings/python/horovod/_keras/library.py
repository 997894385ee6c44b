"""Finds the Keras that is in use. A process may have two, `keras` and `tf_keras`."""

from __future__ import annotations

import functools
import importlib
import os
import types
from typing import Any

from packaging.version import Version

PACKAGES = ("keras", "tf_keras")


@functools.lru_cache(maxsize=None)
def _api_of(package: str) -> Any:
    """Return a package's public names. Before Keras 2.13, only `tf.keras` has them all."""
    module = importlib.import_module(package)
    if Version(getattr(module, "__version__", "2.13")).release >= (2, 13):
        return module
    public = importlib.import_module(f"{package}.api._v2.keras")
    names = types.ModuleType(package)
    # The registry of custom objects moved to `saving` later.
    vars(names).update(vars(public), saving=public.utils)
    return names


# The same rule as that of tf.keras.
_is_legacy = os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True")
keras: Any = _api_of("tf_keras" if _is_legacy else "keras")


def package_of(cls: type) -> str:
    """Return the name of the top-level package that defines a class."""
    return cls.__module__.partition(".")[0]


def keras_of(value: object) -> Any:
    """Return the Keras that a layer or an optimizer comes from, or None for any other value."""
    packages = map(package_of, reversed(type(value).__mro__))
    return next((_api_of(name) for name in packages if name in PACKAGES), None)


def is_keras_3(library: Any) -> bool:
    """Return whether a result of `keras_of` is Keras 3."""
    return hasattr(library, "ops")
