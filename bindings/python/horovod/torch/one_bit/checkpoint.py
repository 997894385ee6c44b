"""The stored form of a 1-bit optimizer. docs/reference/formats.md describes it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from horovod.torch.one_bit.exchange import ErrorBuffers, Errors, Place, Share
from horovod.torch.one_bit.weights import MASTER

KEY = "one_bit"
VERSION = 1


class Format(NamedTuple):
    """An algorithm's name, and the entries of a parameter's state in each of the two stages."""

    algorithm: str
    warming_up: Mapping[str, type]
    compressing: Mapping[str, type]


class Contents(NamedTuple):
    """Validated copies of a state dict's contents."""

    states: dict[int, dict[str, Any]]
    errors: ErrorBuffers


def is_compressing(state: Mapping[str, Any]) -> bool:
    """Return whether the parameter with this state has ended its warm-up."""
    return "preconditioner" in state


def write(form: Format, errors: ErrorBuffers) -> dict[str, Any]:
    """Return the entry for `KEY`. It has only types that `weights_only` loading accepts."""
    shares = {
        position: {index: dict(each._asdict()) for index, each in share.items()}
        for position, share in errors.shares.items()
    }
    header = {"version": VERSION, "algorithm": form.algorithm}
    return {**header, "members": errors.members, "errors": shares}


def read(form: Format, stored: Any, groups: Sequence[Mapping[str, Any]]) -> Contents:
    """Return the contents for an optimizer with these groups, or raise ValueError."""
    header = stored.get(KEY) if isinstance(stored, Mapping) else None
    if not isinstance(header, Mapping):
        raise ValueError(f"it has no entry '{KEY}', so no 1-bit optimizer wrote it")
    if header.get("version") != VERSION:
        raise ValueError(f"its format has version {header.get('version')!r}, not {VERSION}")
    if header.get("algorithm") != form.algorithm:
        raise ValueError(f"it was written by {header.get('algorithm')}")
    _check_groups(_entry(stored, "param_groups", list, "it"), groups)
    counts = dict(enumerate(each.numel() for group in groups for each in group["params"]))

    states = {}
    for index, state in _entry(stored, "state", Mapping, "it").items():
        if index not in counts or not isinstance(state, Mapping):
            raise ValueError(f"its state has the unknown entry {index!r}")
        if state:  # Just reading `optimizer.state[p]` creates an empty entry.
            kinds = form.compressing if is_compressing(state) else form.warming_up
            kinds = {**kinds, MASTER: Tensor} if MASTER in state else kinds
            states[index] = _read_state(state, kinds, counts[index], f"parameter {index}")

    members = _entry(header, "members", int, f"'{KEY}'")
    if members < 1:
        raise ValueError(f"it is of {members} ranks")
    counts = {index: counts[index] for index in states if is_compressing(states[index])}
    shares = {}
    for position, share in _entry(header, "errors", Mapping, f"'{KEY}'").items():
        if position not in range(members) or not isinstance(share, Mapping):
            raise ValueError(f"its errors have the unknown entry {position!r}")
        shares[position] = _read_share(share, Place(position, members), counts)
    return Contents(states, ErrorBuffers(members, shares))


def _check_groups(stored: Sequence[Any], groups: Sequence[Mapping[str, Any]]) -> None:
    indices = [_entry(group, "params", list, "a parameter group") for group in stored]
    theirs, ours = list(map(len, indices)), [len(group["params"]) for group in groups]
    if theirs != ours:
        raise ValueError(f"its parameter groups have sizes {theirs}, not {ours}")
    if [index for each in indices for index in each] != list(range(sum(ours))):
        raise ValueError("its parameters are not numbered in order")


def _read_state(state: Any, kinds: Mapping[str, type], count: int, owner: str) -> dict[str, Any]:
    return {
        key: _read_floats(state, key, count, owner)
        if kind is Tensor
        else _read_number(state, key, kind, owner)
        for key, kind in kinds.items()
    }


def _read_share(share: Mapping[int, Any], place: Place, counts: Mapping[int, int]) -> Share:
    if odd := set(share) ^ set(counts):
        raise ValueError(
            f"the errors of rank {place.position} and the state disagree on the parameters {odd}"
        )
    result = {}
    for index, count in counts.items():
        owner = f"rank {place.position}'s errors for parameter {index}"
        worker = _read_floats(share[index], "worker", count, owner)
        server = _read_floats(share[index], "server", place.length(index, count), owner)
        result[index] = Errors(worker, server)
    return result


def _read_number(holder: Any, key: str, kind: type, owner: str) -> Any:
    number = _entry(holder, key, kind, owner)
    if not 0 <= number < math.inf:
        raise ValueError(f"'{key}' of {owner} is {number}")
    return number


def _read_floats(holder: Any, key: str, count: int, owner: str) -> Tensor:
    tensor: Tensor = _entry(holder, key, Tensor, owner)
    if (tensor.dtype, tensor.shape, tensor.layout) != (torch.float32, (count,), torch.strided):
        raise ValueError(
            f"'{key}' of {owner} is {tensor.dtype} of shape {list(tensor.shape)}, not dense "
            f"torch.float32 of shape [{count}]"
        )
    copied = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
    if key != MASTER and not copied.isfinite().all():  # A weight may be infinite, as in a mask.
        raise ValueError(f"'{key}' of {owner} is not finite")
    return copied


def _entry(holder: Any, key: str, kind: type, owner: str) -> Any:
    if not isinstance(holder, Mapping) or not isinstance(holder.get(key), kind):
        raise ValueError(f"{owner} has no {kind.__name__} '{key}'")
    return holder[key]
