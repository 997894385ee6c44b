"""Broadcasts a model's parameters and buffers."""

from __future__ import annotations

import sys
import warnings
import weakref
from typing import Any, Iterable, Mapping, MutableMapping

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from horovod.common.exceptions import PermanentHorovodInternalError
from horovod.common.layout import rank
from horovod.common.objects import allgather_object
from horovod.torch.internals import buffers_of, have_own_memory
from horovod.torch.state_transfer import (
    References,
    broadcast_state,
    broadcast_tensors,
    children_of,
    is_dense,
    pack,
)

_NAME = "broadcast_parameters"
_EXTRA_STATE = "_extra_state"  # The suffix of the state dict key for a module's `get_extra_state`.


def broadcast_parameters(
    params: Mapping[str, Any] | Iterable[tuple[str, Tensor] | Tensor], root_rank: int
) -> None:
    """Overwrite the given tensors on every rank with the root's values.

    Call it before training, and after loading a checkpoint, so that all ranks start equal.

    Args:
        params: `model.state_dict()`, `model.named_parameters()` or `model.parameters()`. Named
            entries are matched by name. In a dict that the script has built, entries that are not
            tensors are replaced too.
        root_rank: The rank that sends its values.

    Raises:
        HorovodInternalError: The ranks' names, shapes or types differ. Or an entry differs from the
            root's and cannot be overwritten in its module, such as extra state or a copy.
    """
    is_state_dict = hasattr(params, "_metadata")  # Module.state_dict sets that attribute.
    copies = _names_of_copies(params) if is_state_dict and rank() != root_rank else []
    entries = _entries_of(params)
    tensors = {name: value for name, value in entries.items() if is_dense(value)}
    others = {name: value for name, value in entries.items() if name not in tensors}
    _check_same_names(tensors)
    before = {**others, **{name: tensors[name].clone() for name in copies}}
    broadcast_tensors(tensors.items(), root_rank)
    roots: dict[str, Any] = {}
    broadcast_state(lambda: others, roots.update, root_rank, _NAME, near=tensors.values())

    after = {**tensors, **roots}
    changed = [
        name
        for name in {**before, **roots}
        if name not in before or name not in after or not _are_equal(before[name], after[name])
    ]
    if isinstance(params, MutableMapping):
        keys = {str(key): key for key in params}
        params.update({keys.get(name, name): value for name, value in roots.items()})
        if not is_state_dict:
            changed = [name for name in changed if isinstance(roots.get(name), Tensor)]
    # A state dict that shares no tensor with a module may be a checkpoint that is yet to be loaded.
    weights = {name for name in tensors if not name.endswith(_EXTRA_STATE)}
    if changed and weights and weights <= set(copies):
        # To load it later, the script must hold a reference to it. From Python 3.14 on, the
        # reference count may not reveal that. But there the call holds no reference of its own, so
        # a dict that the script does not hold is freed by the `del` below.
        may_be_kept = sys.getrefcount(params) >= _count_references(entries)
        weak_params = weakref.ref(params)
        del params
        if may_be_kept and weak_params() is not None:
            changed = []
            warnings.warn(
                f"{_NAME} got a state dict of copies. They reach the module only if the script "
                "passes this dict to load_state_dict",
                stacklevel=2,
            )
    _check_none_lost(changed)


def broadcast_module(module: nn.Module, root_rank: int) -> None:
    """Load the root's `state_dict` on every rank."""
    broadcast_state(
        module.state_dict,
        lambda entries: load_module(module, entries),
        root_rank,
        "broadcast_module",
        in_place=True,
    )


def load_module(module: nn.Module, entries: Mapping[str, Any]) -> None:
    """Load a state dict, even if buffers were created, resized or dropped since it was saved."""
    own = module.state_dict().keys()
    for prefix, owner in module.named_modules():
        for name, buffer in buffers_of(owner):
            key = f"{prefix}.{name}" if prefix else name
            wanted: Any = entries.get(key)
            if key not in entries and key in own:
                setattr(owner, name, None)
            elif is_dense(wanted) and (buffer is None or not is_lazy(buffer)):
                if buffer is None:
                    setattr(owner, name, torch.empty_like(wanted))
                elif buffer.shape != wanted.shape:
                    setattr(owner, name, buffer.new_empty(wanted.shape))
    module.load_state_dict(entries)


def _names_of_copies(entries: Any) -> list[str]:
    """Return the names of the dense tensors whose memory only this dict refers to."""
    names = []
    for name in list(entries):
        if type(entries[name]) is not Tensor or not is_dense(entries[name]):
            continue
        # Replace the tensor by an alias. If it stays alive, the module holds this very tensor.
        original = weakref.ref(entries[name])
        entries[name] = entries[name].data
        if original() is not None:
            entries[name] = original()
            continue
        if have_own_memory([entries[name]]):
            names.append(str(name))
    return names


def _count_references(argument: object) -> int:
    """Return the reference count that a function sees for its argument."""
    return sys.getrefcount(argument)


def _are_equal(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        first, second = (
            each.dequantize() if each.is_quantized else each.to_dense() for each in (first, second)
        )
        if (first.shape, first.dtype) != (second.shape, second.dtype):
            return False
        first, second = first.cpu(), second.cpu()
        return bool((first.eq(second) | (first.isnan() & second.isnan())).all())
    if isinstance(first, (dict, list, tuple)) and type(first) is type(second):
        ours, theirs = dict(children_of(first)), dict(children_of(second))
        return ours.keys() == theirs.keys() and all(_are_equal(ours[at], theirs[at]) for at in ours)
    if first is None or isinstance(first, (bytes, str, int, set, frozenset)):
        return type(first) is type(second) and first == second
    return _are_equal(*(pack(each, References()) for each in (first, second)))


def _check_none_lost(names: list[str]) -> None:
    for other, lost in enumerate(allgather_object(names, _NAME)):
        if lost:
            raise PermanentHorovodInternalError(
                f"On rank {other} the entries {lost} differ from the root's, and {_NAME} cannot "
                "overwrite them in their module: they are extra state, copies, or sparse or "
                "quantized. Call hvd.elastic.TorchState(model).sync() instead, which loads rank "
                "0's state dict on every rank, in any job"
            )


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
        # A list that joins several models may repeat names. Those are matched by position.
        entries[f"{name}.{index}" if name in entries else name] = value
    return entries


def _invalid(params: object) -> ValueError:
    return ValueError(
        f"invalid params of type {type(params).__name__}; "
        "pass model.state_dict(), (name, tensor) pairs or tensors"
    )


def _check_same_names(names: Iterable[str]) -> None:
    """Raise on all ranks if their names differ, since the broadcasts would then hang."""
    first, *rest = allgather_object(set(names), _NAME)
    for other, theirs in enumerate(rest, start=1):
        if theirs != first:
            raise PermanentHorovodInternalError(
                f"Mismatched tensor names in broadcast_parameters: only rank 0 has "
                f"{sorted(first - theirs)}, and only rank {other} has {sorted(theirs - first)}"
            )
