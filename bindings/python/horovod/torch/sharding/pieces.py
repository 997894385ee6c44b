"""One rank's optimizer state as plain data, resharding, and conversion to a plain `state_dict`."""

from __future__ import annotations

import copy
import math
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence, TypedDict

import torch
from torch import Tensor

from horovod.common.shares import share_of

# A top-level key, which a plain optimizer ignores. Inside `state`, loading would round the values
# to 16 bits.
_MASTERS = "master_weights"
# For a scalar parameter, only these names distinguish scalar state from state for each element.
_SCALARS_OF_PYTORCH = {"step", "mu_product", "eta", "mu"}


class Place(NamedTuple):
    """A position among the ranks that share a state."""

    position: int
    size: int

    def shard_of(self, count: int) -> slice:
        """Return this position's shard of `count` elements, as reducescatter divides them."""
        share = share_of(count, self.position, self.size)
        return slice(share.start, share.stop)


WHOLE = Place(0, 1)


class Piece(TypedDict):
    """One rank's optimizer state.

    Each 1-D tensor is a shard of a flattened tensor. Everything else is equal in all pieces.
    Parameters are identified by their index, counted through all groups.
    """

    place: tuple[int, int]
    shapes: list[list[int]]
    groups: list[dict[str, Any]]
    state: dict[int, dict[str, Any]]
    masters: dict[int, Tensor]
    extras: dict[str, Any]  # The `state_dict` entries of no parameter and no group.


def is_shard(value: object) -> bool:
    """Return whether a value in a piece has an entry for each element."""
    return isinstance(value, Tensor) and value.dim() == 1


def map_values(piece: Piece, change: Callable[[int, str | None, Any], Any]) -> Piece:
    """Return `piece` with `change(index, key, value)` for each value. A master copy has no key."""
    changed = piece.copy()
    changed["state"] = {
        index: {key: change(index, key, value) for key, value in entries.items()}
        for index, entries in piece["state"].items()
    }
    changed["masters"] = {i: change(i, None, each) for i, each in piece["masters"].items()}
    return changed


def copy_to_host(piece: Piece) -> Piece:
    """Return a copy that shares nothing with `piece`, and is on no GPU."""

    def duplicate(value: Any) -> Any:
        if type(value) is dict:
            return {key: duplicate(each) for key, each in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(duplicate, value))
        if not isinstance(value, Tensor):
            return copy.deepcopy(value)
        return value.detach().clone() if value.is_cpu else value.detach().cpu()

    copied: Piece = duplicate(piece)
    return copied


def cut(piece: Piece, place: Place) -> Piece:
    """Return views of the parts of `piece` that lie in the shards of `place`, for `join`."""

    def overlap(index: int, key: str | None, value: Any) -> Any:
        if not is_shard(value):
            return value
        count = math.prod(piece["shapes"][index])
        first, wanted = Place(*piece["place"]).shard_of(count).start, place.shard_of(count)
        return value[max(wanted.start - first, 0) : max(wanted.stop - first, 0)]

    fragment = map_values(piece, overlap)
    fragment["place"] = place.position, place.size
    return fragment


def join(fragments: Sequence[Piece]) -> Piece:
    """Concatenate the results of `cut`, in the order of `sources`, into a new piece."""

    def concatenate(index: int, key: str | None, value: Any) -> Any:
        if not is_shard(value):
            return copy.deepcopy(value)
        if key is None:
            return torch.cat([each["masters"][index] for each in fragments])
        return torch.cat([each["state"][index][key] for each in fragments])

    return map_values(fragments[0], concatenate)


def sources(place: Place, size: int, shapes: Iterable[Sequence[int]]) -> list[int]:
    """Return the positions, among `size` former ranks, whose pieces `place` needs: one or more."""
    positions = {place.position * size // place.size}
    for count in set(map(math.prod, shapes)):
        wanted = place.shard_of(count)
        if wanted.start < wanted.stop:
            first, last = (_owner_of(each, count, size) for each in (wanted.start, wanted.stop - 1))
            positions.update(range(first, last + 1))
    return sorted(positions)


def _owner_of(element: int, count: int, size: int) -> int:
    each, extra = divmod(count, size)
    return element // (each + 1) if element < extra * (each + 1) else (element - extra) // each


def to_plain(whole: Piece) -> dict[str, Any]:
    """Return a `state_dict` of views of `whole`."""

    def shape(index: int, key: str | None, value: Any) -> Any:
        return value.view(whole["shapes"][index]) if is_shard(value) else value

    shaped = map_values(whole, shape)
    masters = {_MASTERS: shaped["masters"]} if shaped["masters"] else {}
    state = {**shaped["state"], **whole["extras"].get("state", {})}
    return {**whole["extras"], "state": state, "param_groups": whole["groups"], **masters}


def from_plain(plain: Any, own: Piece) -> Piece:
    """Return a piece of views of `plain`, or raise ValueError unless it fits `own`."""
    try:
        groups, state, masters = plain["param_groups"], plain["state"], plain.get(_MASTERS, {})
        check_groups(groups, own["groups"])
        keys = [key for group in groups for key in group["params"]]
        extras = {key: plain[key] for key in plain if key not in ("param_groups", _MASTERS)}
        extras["state"] = {key: state[key] for key in state.keys() - keys}
        whole = Piece(
            place=(0, 1),
            shapes=own["shapes"],
            groups=[{**new, "params": old["params"]} for new, old in zip(groups, own["groups"])],
            state={index: dict(state[key]) for index, key in enumerate(keys) if key in state},
            masters={index: masters[key] for index, key in enumerate(keys) if key in masters},
            extras=extras,
        )
    except (AttributeError, IndexError, KeyError, TypeError) as error:
        raise ValueError(
            f"This {type(plain).__name__} is not an optimizer's state_dict, with 'state' and "
            f"'param_groups': {error!r}"
        ) from None
    scalars = _SCALARS_OF_PYTORCH | {
        key
        for index, entries in whole["state"].items()
        for key, value in entries.items()
        if own["shapes"][index] and isinstance(value, Tensor) and value.dim() == 0
    }

    def flatten(index: int, key: str | None, value: Any) -> Any:
        if not isinstance(value, Tensor) or (value.dim() == 0 and key in scalars):
            return value
        if list(value.shape) != own["shapes"][index]:
            raise ValueError(
                f"The state's '{key or _MASTERS}' of parameter {index} has the shape "
                f"{list(value.shape)}, but the parameter has {own['shapes'][index]}"
            )
        return (value.to_dense() if value.is_sparse else value).detach().reshape(-1)

    return map_values(whole, flatten)


def check_groups(given: Sequence[Mapping[str, Any]], own: Sequence[Mapping[str, Any]]) -> None:
    """Raise ValueError unless both have the same number of parameters in each group."""
    theirs, ours = ([len(group["params"]) for group in groups] for groups in (given, own))
    if theirs != ours:
        raise ValueError(
            f"The state has parameter groups of the sizes {theirs}, but this optimizer has {ours}"
        )
