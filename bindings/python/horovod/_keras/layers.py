"""Reads the arguments that name the parts of a model which each rank keeps to itself."""

from __future__ import annotations

from typing import Any, Callable

from horovod._keras.library import keras_of


def trainable_weights_of(local_layers: Any) -> list[Any]:
    """Return the trainable weights of no layer, of one, or of several."""
    layers = _as_list(local_layers, _is_layer, "local_layers", "Keras layer")
    for layer in layers:
        if not layer.built and not layer.weights:
            raise ValueError(
                f"The local layer '{layer.name}' has no weights yet; build the model first"
            )
    return [weight for layer in layers for weight in layer.trainable_weights]


def read_variables(local_variables: Any) -> list[Any]:
    """Return a list of no variable, of one, or of several."""
    return _as_list(local_variables, is_variable, "local_variables", "variable")


def is_variable(value: object) -> bool:
    """Return whether this is a variable of Keras 3 or of TensorFlow."""
    return hasattr(value, "assign") and hasattr(value, "trainable")


def name_of(variable: Any) -> str:
    """Return what identifies a variable in a message."""
    return str(getattr(variable, "path", variable.name))


def _is_layer(value: object) -> bool:
    library = keras_of(value)
    return library is not None and isinstance(value, library.layers.Layer)


def _as_list(values: Any, is_item: Callable[[Any], bool], argument: str, kind: str) -> list[Any]:
    if values is None:
        return []
    items = [values] if is_item(values) or not hasattr(values, "__iter__") else list(values)
    for item in items:
        if not is_item(item):
            raise ValueError(
                f"{argument} must be a {kind} or a list of them, but has a {type(item).__name__}"
            )
    return items
