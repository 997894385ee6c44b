"""Reads DistributedOptimizer's `groups`: parameters whose gradients set out together."""

from __future__ import annotations

import warnings
from typing import Mapping, Sequence

from torch import Tensor


def read_groups(
    groups: int | Sequence[Sequence[Tensor]] | None, num_groups: int, names: Mapping[Tensor, str]
) -> list[list[Tensor]]:
    """Return the groups, with only those parameters that are in `names`."""
    if num_groups != 0:
        warnings.warn("num_groups= is deprecated; pass groups=", DeprecationWarning, stacklevel=3)
        groups = num_groups if groups is None else groups
    if groups is None:
        return []
    if isinstance(groups, int) and groups > 0:
        return _cut([parameter for parameter in names if parameter.requires_grad], groups)
    if not isinstance(groups, (list, tuple)):
        raise ValueError(
            f"groups must be a positive integer or a list of lists of parameters, not {groups!r}"
        )
    if any(isinstance(group, Tensor) or not hasattr(group, "__iter__") for group in groups):
        raise ValueError("Each entry of groups must be a list of parameters")
    listed = [list(group) for group in groups]
    _check_members([member for group in listed for member in group], names)
    return [[member for member in group if member in names] for group in listed]


def _cut(parameters: list[Tensor], count: int) -> list[list[Tensor]]:
    each, extra = divmod(len(parameters), count)
    ends = [index * each + min(index, extra) for index in range(min(count, len(parameters)) + 1)]
    return [parameters[start:end] for start, end in zip(ends, ends[1:])]


def _check_members(members: Sequence[object], names: Mapping[Tensor, str]) -> None:
    seen = set()
    for member in members:
        if not isinstance(member, Tensor):
            raise ValueError(f"groups must hold only tensors, but has a {type(member).__name__}")
        if member in seen:
            raise ValueError(
                f"The parameter '{names.get(member, '?')}' is listed twice in groups; "
                "it can be in only one"
            )
        seen.add(member)
