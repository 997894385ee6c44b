"""Checks the arguments that the distributed optimizers of all frameworks share."""

from __future__ import annotations

import math
import warnings
from typing import Any, Callable, Sequence, TypeVar

from horovod.common.reduce_ops import Adasum, Average, Max, Min, Product, Sum
from horovod.common.shares import share_of

_Item = TypeVar("_Item")


def check_op(op: int) -> None:
    """Raise ValueError unless `op` is one of the reduce operations."""
    if op not in (Average, Sum, Adasum, Min, Max, Product):
        raise ValueError(f"op must be hvd.Average, Sum, Adasum, Min, Max or Product, not {op!r}")


def check_passes(passes: int) -> None:
    """Raise ValueError unless `passes` is a valid `backward_passes_per_step`."""
    if passes <= 0:
        raise ValueError(f"backward_passes_per_step must be at least 1, not {passes}")


def check_predivide_factor(factor: float, op: int) -> None:
    """Raise ValueError unless `factor` is a valid `gradient_predivide_factor` for `op`."""
    if factor == 0 or not math.isfinite(factor):
        raise ValueError(f"gradient_predivide_factor must be finite and not zero, but is {factor}")
    if factor != 1.0 and op != Average:
        raise ValueError("gradient_predivide_factor works only with op=hvd.Average")


def read_groups(
    groups: Any, num_groups: int, is_parameter: Callable[[Any], bool], name_of: Callable[[Any], str]
) -> int | list[list[Any]] | None:
    """Check the `groups` argument, and return None, a positive count, or lists of parameters."""
    if num_groups != 0:
        warnings.warn("num_groups= is deprecated; pass groups=", DeprecationWarning, stacklevel=3)
        groups = num_groups if groups is None else groups
    if groups is None:
        return None
    if isinstance(groups, int) and groups > 0:
        return groups
    if not isinstance(groups, (list, tuple)):
        raise ValueError(
            f"groups must be a positive integer or a list of lists of parameters, not {groups!r}"
        )
    if any(is_parameter(group) or not hasattr(group, "__iter__") for group in groups):
        raise ValueError("Each entry of groups must be a list of parameters")
    listed = [list(group) for group in groups]
    seen = set()
    for member in (member for group in listed for member in group):
        if not is_parameter(member):
            raise ValueError(f"groups must hold only tensors, but has a {type(member).__name__}")
        if id(member) in seen:
            raise ValueError(
                f"The parameter '{name_of(member)}' is listed twice in groups; "
                "it can be in only one"
            )
        seen.add(id(member))
    return listed


def cut_into_groups(items: Sequence[_Item], count: int) -> list[list[_Item]]:
    """Return up to `count` consecutive groups of nearly equal length, the longer ones first."""
    shares = (share_of(len(items), index, count) for index in range(min(count, len(items))))
    return [list(items[each.start : each.stop]) for each in shares]
