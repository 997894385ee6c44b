"""Pickles objects for ranks that run the same script, and so already have its classes.

Plain cloudpickle sends a copy of each class and function of `__main__`. Received instances would
then belong to a second class of the same name, and on the sender the copy's methods would replace
the real ones.
"""

from __future__ import annotations

import functools
import io
import pickle
import sys
import types
from typing import Any, Callable

import cloudpickle


def dumps(value: object) -> bytes:
    """Return bytes for `pickle.loads`."""
    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


class Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    """Sends the script's definitions by name, and lambdas and local classes by value."""

    def reducer_override(self, value: Any) -> Any:
        """Return how to rebuild a class or a function."""
        if isinstance(value, (type, types.FunctionType)):
            name = value.__qualname__
            if _find_in_script(name) is value:
                return _load_definition, (name, _try_to_copy(value))
        reduced = super().reducer_override(value)
        if isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) == 6:
            members = set(vars(value)) - {"__slotnames__"}  # pickle adds that member as a cache.
            return *reduced[:5], functools.partial(_fill_class, reduced[5], members)
        return reduced


def _find_in_script(name: str) -> object:
    found: Any = sys.modules.get("__main__")
    for part in name.split("."):
        found = getattr(found, part, None)
    is_definition = isinstance(found, (type, types.FunctionType))
    return found if is_definition and found.__module__ == "__main__" else None


def _try_to_copy(definition: object) -> bytes | None:
    """Pickle the definition by value, as a fallback for a rank that has not defined it."""
    try:
        copied: bytes = cloudpickle.dumps(definition)
    except Exception:  # It may use a global that cannot be pickled, such as an open file.
        return None
    return copied


def _load_definition(name: str, copied: bytes | None) -> object:
    if (own := _find_in_script(name)) is not None:
        return own
    if copied is None:
        raise pickle.UnpicklingError(
            f"This rank's script has not defined {name}, and the sender could not pickle its "
            "definition; define it on every rank"
        )
    return pickle.loads(copied)


def _fill_class(
    fill: Callable[[type, Any], object], members: set[str], cls: type, state: Any
) -> None:
    """Set the members of a newly created class. A class that already exists here is left alone."""
    if not members <= set(vars(cls)):
        fill(cls, state)
