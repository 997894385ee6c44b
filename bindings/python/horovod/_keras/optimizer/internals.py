"""Reads the private attributes of the three kinds of optimizer: legacy, Keras 2 and Keras 3."""

from __future__ import annotations

from typing import Any, Sequence

from horovod._keras.backends import backend
from horovod._keras.layers import is_variable
from horovod._keras.library import keras_of


def is_optimizer(value: object) -> bool:
    """Return whether this is an optimizer of any Keras."""
    library = keras_of(value)
    if library is None:
        return False
    # In Keras 2.9 and 2.10, the newer kind is still experimental.
    modules = library.optimizers, getattr(library.optimizers, "experimental", None)
    bases = tuple(each.Optimizer for each in modules if each and hasattr(each, "Optimizer"))
    return isinstance(value, bases) or is_legacy(value)


def is_legacy(optimizer: object) -> bool:
    """Return whether this is one of `keras.optimizers.legacy`."""
    return hasattr(type(optimizer), "_create_all_weights")


def scales_loss(optimizer: object) -> bool:
    """Return whether this is a LossScaleOptimizer."""
    return isinstance(optimizer, keras_of(optimizer).mixed_precision.LossScaleOptimizer)


def innermost(optimizer: Any) -> Any:
    """Return the optimizer that changes the weights."""
    return optimizer.inner_optimizer if scales_loss(optimizer) else optimizer


def step_counter(optimizer: Any) -> Any:
    """Return the variable behind `iterations`."""
    inner = innermost(optimizer)
    counter = getattr(inner, "_iterations", None)
    return inner.iterations if counter is None else counter


def rate_variables_of(optimizer: Any) -> list[Any]:
    """Return a list with the learning rate's variable. For a schedule it is empty."""
    own = vars(optimizer) if optimizer is not None and not scales_loss(optimizer) else {}
    rate = own.get("_learning_rate", own.get("_hyper", {}).get("learning_rate"))
    return [rate] if is_variable(rate) else []


def moving_averages_of(optimizer: Any) -> list[Any]:
    """Return the slots of `use_ema`."""
    return list(vars(innermost(optimizer)).get("_model_variables_moving_average", ()))


def is_built(optimizer: Any) -> bool:
    """Return whether the slots exist."""
    inner = innermost(optimizer)
    if is_legacy(inner):
        return inner._iterations is not None and bool(inner._slots)
    return bool(getattr(optimizer, "built", False) or getattr(inner, "_built", False))


def build(optimizer: Any, variables: Sequence[Any]) -> None:
    """Create the slots, unless they exist."""
    with backend.outside_step():
        if is_legacy(optimizer):
            optimizer._create_all_weights(variables)
        elif not is_built(optimizer):
            optimizer.build(list(variables))


def built_for(optimizer: Any, variables: Sequence[Any]) -> list[int]:
    """Return the indices in `variables` of those that the optimizer was built for, in its order.

    The list is empty if it also knows other variables, since these alone could not rebuild it.
    """
    known = list(vars(optimizer).get("_slots") or _positions_in(optimizer))
    if not known:
        return []
    positions = {_key_of(optimizer, each): index for index, each in enumerate(variables)}
    found = [positions[key] for key in known if key in positions]
    return found if len(found) == len(known) or is_legacy(optimizer) else []


def state_of(optimizer: Any) -> list[Any]:
    """Return the variables that must be equal on all ranks, even those that Keras 2 omits."""
    inner = innermost(optimizer)
    # Read these first, since a legacy optimizer creates them on first access.
    more = [step_counter(optimizer), vars(inner).get("_learning_rate")]
    if is_legacy(inner):
        more += map(inner._get_hyper, sorted(inner._hyper))
    loss_scale = vars(optimizer).get("_loss_scale")
    more += [getattr(loss_scale, name, None) for name in ("current_loss_scale", "counter")]
    owner = optimizer if loss_scale is None else inner  # Keras 2.11 cannot list the outer one's.
    listed = owner.variables() if callable(owner.variables) else owner.variables
    return list({id(each): each for each in (*more, *listed) if is_variable(each)}.values())


def slots_of(optimizer: Any, variables: Sequence[Any]) -> list[Any]:
    """Return the optimizer's slots for these variables."""
    inner = innermost(optimizer)
    if is_legacy(inner):
        by_name = (inner._slots.get(_key_of(inner, each), {}) for each in variables)
        return [slots[name] for slots in by_name for name in sorted(slots)]
    positions = _positions_in(inner)
    keys = (_key_of(inner, each) for each in variables)
    chosen = [positions[key] for key in keys if key in positions]
    # By convention, each kind of slot has a list with an entry for each variable.
    return [
        column[position]
        for name, column in sorted(vars(inner).items())
        if isinstance(column, list) and len(column) == len(positions)
        if name not in ("_variables", "_trainable_variables") and not name.startswith("_self_")
        for position in chosen
        if is_variable(column[position])
    ]


def _positions_in(optimizer: Any) -> dict[Any, int]:
    own = vars(optimizer)
    return own.get("_trainable_variables_indices") or own.get("_index_dict") or {}


def _key_of(optimizer: Any, variable: Any) -> Any:
    if is_legacy(optimizer):
        return variable._shared_name if variable._in_graph_mode else variable._unique_id
    return optimizer._var_key(variable)
