"""Makes a new optimizer from the configuration of another, with what that leaves out."""

from __future__ import annotations

from typing import Any

from horovod._keras.library import is_keras_3, keras_of
from horovod._keras.optimizer.anatomy import is_legacy, scales_loss
from horovod._keras.optimizer.mixin import plain_class_of

_NOT_IN_CONFIG = ("_exclude_from_weight_decay", "gradient_aggregator", "gradient_transformers")


def fresh_copy(optimizer: Any) -> Any:
    """Return an optimizer like this one that has taken no step, and is not distributed."""
    cls = plain_class_of(optimizer)
    if scales_loss(optimizer):
        kind = "name" if is_keras_3(keras_of(optimizer)) else "dynamic"
        names = kind, "initial_scale", "dynamic_growth_steps"
        options = {name: getattr(optimizer, name) for name in names}
        return cls(fresh_copy(optimizer.inner_optimizer), **options)
    copy = cls.from_config(_config_of(optimizer))
    for name, value in vars(optimizer).items():
        if name.startswith(_NOT_IN_CONFIG):
            vars(copy)[name] = value
    return copy


def _config_of(optimizer: Any) -> dict[str, Any]:
    # A schedule is handed over as it is. Most that users write cannot be serialized and read back.
    holder = optimizer._hyper if is_legacy(optimizer) else vars(optimizer)
    key = "learning_rate" if is_legacy(optimizer) else "_learning_rate"
    rate = holder.get(key)
    if not callable(rate):
        return dict(optimizer.get_config())
    holder[key] = 0.0
    try:
        return {**optimizer.get_config(), "learning_rate": rate}
    finally:
        holder[key] = rate
