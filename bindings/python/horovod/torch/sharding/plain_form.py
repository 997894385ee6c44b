"""Converts between a piece that holds everything and the `state_dict` of a plain optimizer."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from torch import Tensor

from horovod.torch.sharding.pieces import Piece, is_stretch, map_values

# At the top level, which a plain optimizer ignores. In `state` it would round them to 16 bits.
_MASTERS = "master_weights"
# Beside a parameter without dimensions, only their names tell these from the rest.
_SCALARS_OF_PYTORCH = {"step", "mu_product", "eta", "mu"}


def to_plain(whole: Piece) -> dict[str, Any]:
    """Return a `state_dict` of views of `whole`."""

    def shape(index: int, key: str | None, value: Any) -> Any:
        return value.view(whole["shapes"][index]) if is_stretch(value) else value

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
    """Raise ValueError unless both have as many parameters in each group."""
    theirs, ours = ([len(group["params"]) for group in groups] for groups in (given, own))
    if theirs != ours:
        raise ValueError(
            f"The state has parameter groups of the sizes {theirs}, but this optimizer has {ours}"
        )
