"""Checks the options and the parameters of a group."""

from __future__ import annotations

import math
import numbers
from typing import Any, Callable, Iterable, Mapping

import torch
from torch import Tensor

_DTYPES = torch.float32, torch.bfloat16, torch.float16
_SMALLEST_EPS = 1e-30  # Its reciprocal must fit float32.


def _is_number(value: Any, least: float = 0, limit: float = math.inf) -> bool:
    is_scalar = value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, numbers.Real)
    return is_scalar and least <= float(value) < limit


def _is_fraction(value: Any) -> bool:
    return _is_number(value, limit=1)


def _is_pair(value: Any, is_valid: Callable[[Any], bool]) -> bool:
    return isinstance(value, (tuple, list)) and len(value) == 2 and all(map(is_valid, value))


def _is_range(value: Any) -> bool:
    return _is_pair(value, _is_number) and bool(0 < value[0] <= value[1])


_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "lr": (_is_number, "a number of at least 0"),
    "betas": (lambda value: _is_pair(value, _is_fraction), "two numbers in [0, 1)"),
    "eps": (lambda value: _is_number(value, _SMALLEST_EPS), f"at least {_SMALLEST_EPS}"),
    "weight_decay": (_is_number, "a number of at least 0"),
    "warmup_steps": (lambda value: type(value) is int and value > 0, "an int of at least 1"),
    "decoupled_weight_decay": (lambda value: isinstance(value, bool), "True or False"),
    "trust_bounds": (_is_range, "two numbers, with 0 < least <= greatest"),
    "trust_beta": (_is_fraction, "a number in [0, 1)"),
    "ratio_bounds": (_is_range, "two numbers, with 0 < least <= greatest"),
    "ratio_change": (_is_fraction, "a number in [0, 1)"),
}


def check_options(group: Mapping[str, Any], names: Iterable[str]) -> None:
    """Raise ValueError unless the group has a valid value for each of these options."""
    for name in filter(_RULES.__contains__, names):
        is_valid, wanted = _RULES[name]
        if not is_valid(group.get(name)):
            raise ValueError(f"{name} must be {wanted}, not {group.get(name)!r}")


def check_parameter(parameter: Tensor) -> None:
    """Raise ValueError for one that float32 arithmetic would harm."""
    if parameter.dtype not in _DTYPES or parameter.layout is not torch.strided:
        raise ValueError(
            "A 1-bit optimizer trains dense parameters of float32, bfloat16 or float16, not one "
            f"of {parameter.dtype} with the layout {parameter.layout}"
        )
