"""Checks what callers give, so that a mistake shows where it was made and not in some actor."""

from __future__ import annotations

import math
import numbers
from typing import Any, Mapping


def check_count(name: str, value: Any, least: int = 1) -> int:
    """Return a whole number."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def check_amount(name: str, value: Any) -> float:
    """Return a finite number above 0."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a number above 0, not {value!r}")
    return float(value)


def check_callable(name: str, value: object) -> None:
    """Refuse, for one, the result of a function in place of the function."""
    if not callable(value):
        raise TypeError(f"{name} must be callable, not {value!r}")


def check_variables(name: str, values: Any) -> dict[str, str]:
    """Return variables for an environment, whose values may be numbers or paths."""
    if not isinstance(values or {}, Mapping):
        raise ValueError(f"{name} must be a dict of names and values, not {values!r}")
    variables = {key: str(value) for key, value in (values or {}).items()}
    for key, text in variables.items():
        if not isinstance(key, str) or not key or "=" in key or "\0" in key + text:
            raise ValueError(f"{name} has an entry that no environment can hold: {key!r}")
    return variables
