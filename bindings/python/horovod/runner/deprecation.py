"""Arguments that Horovod renamed."""

from __future__ import annotations

import warnings
from typing import Any


def renamed(old_name: str, old_value: Any, name: str, value: Any) -> Any:
    """Return the value to use, and warn the caller's caller if it came by its old name."""
    if old_value is None:
        return value
    warnings.warn(f"{old_name} is now called {name}", DeprecationWarning, stacklevel=3)
    return old_value
