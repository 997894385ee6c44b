"""Gives every rank the root's weights."""

from __future__ import annotations

from typing import Any, Iterable, Mapping, MutableMapping

from torch import Tensor

from horovod.common.exceptions import PermanentHorovodInternalError
from horovod.common.objects import allgather_object, broadcast_object
from horovod.common.waiting import synchronize_all
from horovod.torch.collectives.broadcast import broadcast_async_


def broadcast_parameters(
    params: Mapping[str, Any] | Iterable[tuple[str, Tensor] | Tensor], root_rank: int
) -> None:
    """Overwrite each tensor with the root's.

    Args:
        params: `model.state_dict()`, `model.named_parameters()` or `model.parameters()`. Named
            entries match by name. An entry of a dict that is no tensor is replaced in that dict.
        root_rank: The rank whose values everybody gets.

    Raises:
        HorovodInternalError: The ranks' names, shapes or types differ.
    """
    entries = _entries_of(params)
    tensors = {name: value for name, value in entries.items() if isinstance(value, Tensor)}
    _check_same_names(tensors)

    handles = []
    try:
        for name, tensor in tensors.items():
            handles.append(broadcast_async_(tensor, root_rank, name))
    finally:
        synchronize_all(handles)

    others = {name: value for name, value in entries.items() if name not in tensors}
    others = broadcast_object(others, root_rank, "broadcast_parameters")
    if isinstance(params, MutableMapping):
        keys = {str(key): key for key in params}
        params.update({keys.get(name, name): value for name, value in others.items()})


def _entries_of(params: object) -> dict[str, Any]:
    if isinstance(params, Mapping):
        return {str(key): value for key, value in params.items()}
    if not isinstance(params, Iterable) or isinstance(params, Tensor):
        raise _invalid(params)
    entries = {}
    for index, item in enumerate(params):
        if isinstance(item, Tensor):
            name, value = f"parameter.{index}", item
        elif isinstance(item, tuple) and len(item) == 2:
            name, value = str(item[0]), item[1]
        else:
            raise _invalid(params)
        # Lists joined from several models repeat names, which then match by their order.
        entries[f"{name}.{index}" if name in entries else name] = value
    return entries


def _invalid(params: object) -> ValueError:
    return ValueError(
        f"invalid params of type {type(params).__name__}; "
        "pass model.state_dict(), (name, tensor) pairs or tensors"
    )


def _check_same_names(names: Iterable[str]) -> None:
    """Raise on all ranks where some would wait for ever for a tensor that others do not have."""
    first, *rest = allgather_object(set(names), "broadcast_parameters")
    for rank, theirs in enumerate(rest, start=1):
        if theirs != first:
            raise PermanentHorovodInternalError(
                f"Mismatched tensor names in broadcast_parameters: only rank 0 has "
                f"{sorted(first - theirs)}, and only rank {rank} has {sorted(theirs - first)}"
            )
