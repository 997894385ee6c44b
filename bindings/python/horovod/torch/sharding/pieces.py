"""One rank's part of an optimizer's state as plain data, and how parts are cut and joined anew."""

from __future__ import annotations

import copy
import math
from typing import Any, Callable, Iterable, NamedTuple, Sequence, TypedDict

import torch
from torch import Tensor

from horovod.common.shares import share_of


class Place(NamedTuple):
    """A position among the ranks that share a state."""

    position: int
    size: int

    def stretch_of(self, count: int) -> slice:
        """Return which of `count` elements belong here, as after a reducescatter."""
        share = share_of(count, self.position, self.size)
        return slice(share.start, share.stop)


WHOLE = Place(0, 1)


class Piece(TypedDict):
    """A tensor of one dimension is a stretch of a flattened one. All else is equal in each piece.

    Parameters are known by their index, counted through all groups.
    """

    place: tuple[int, int]
    shapes: list[list[int]]
    groups: list[dict[str, Any]]
    state: dict[int, dict[str, Any]]
    masters: dict[int, Tensor]
    extras: dict[str, Any]  # What a `state_dict` holds for no parameter and no group.


def is_stretch(value: object) -> bool:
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
    """Return views of what `piece` holds of the stretches of `place`, for `join`."""

    def overlap(index: int, key: str | None, value: Any) -> Any:
        if not is_stretch(value):
            return value
        count = math.prod(piece["shapes"][index])
        first, wanted = Place(*piece["place"]).stretch_of(count).start, place.stretch_of(count)
        return value[max(wanted.start - first, 0) : max(wanted.stop - first, 0)]

    fragment = map_values(piece, overlap)
    fragment["place"] = place.position, place.size
    return fragment


def join(fragments: Sequence[Piece]) -> Piece:
    """Return a new piece from what `cut` has made of each of its `sources`, in their order."""

    def concatenate(index: int, key: str | None, value: Any) -> Any:
        if not is_stretch(value):
            return copy.deepcopy(value)
        if key is None:
            return torch.cat([each["masters"][index] for each in fragments])
        return torch.cat([each["state"][index][key] for each in fragments])

    return map_values(fragments[0], concatenate)


def sources(place: Place, size: int, shapes: Iterable[Sequence[int]]) -> list[int]:
    """Return the positions, among `size` former ranks, whose pieces `place` needs. Never none."""
    positions = {place.position * size // place.size}
    for count in set(map(math.prod, shapes)):
        wanted = place.stretch_of(count)
        if wanted.start < wanted.stop:
            first, last = (_owner_of(each, count, size) for each in (wanted.start, wanted.stop - 1))
            positions.update(range(first, last + 1))
    return sorted(positions)


def _owner_of(element: int, count: int, size: int) -> int:
    each, extra = divmod(count, size)
    return element // (each + 1) if element < extra * (each + 1) else (element - extra) // each
