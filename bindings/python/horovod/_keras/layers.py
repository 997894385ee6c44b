"""Finds the layers and variables of a model, and those that an argument names."""

from __future__ import annotations

import collections
import operator
from typing import Any, Callable, Iterator, Sequence, Tuple

from horovod._keras.library import keras_of

# The location of an object in a model. It contains no generated name, so it is equal on all ranks.
Path = Tuple[Any, ...]


def steps_per_execution(model: Any) -> int:
    """Return how many batches one call of a model's `train_function` takes."""
    variable = getattr(model, "_steps_per_execution", None)  # Of Keras 2.
    return int((getattr(model, "steps_per_execution", None) or 1) if variable is None else variable)


def layers_of(model: Any) -> dict[Path, Any]:
    """Return a model and all its layers, keyed by class name and index within that class."""
    # Keras 2 also saves what a plain tf.Module holds.
    flatten = getattr(model, "_flatten_modules", None) or model._flatten_layers
    counts: collections.Counter[str] = collections.Counter()
    layers: dict[Path, Any] = {}
    for layer in flatten():
        kind = "" if layer is model else type(layer).__name__
        layers[kind, counts[kind]] = layer
        counts[kind] += 1
    return layers


def attributes_of(owner: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield the objects in the attributes of `owner`, also from within lists and dicts."""

    def walk(items: Any, path: Path, outer: tuple[int, ...]) -> Iterator[tuple[Path, Any]]:
        for key, value in list(items):
            if value is None or isinstance(value, (str, int, float)) or id(value) in outer:
                continue
            if isinstance(value, dict):
                named = sorted(((str(name), each) for name, each in value.items()), key=_first)
                yield from walk(named, (*path, key), (*outer, id(value)))
            elif isinstance(value, (list, tuple)):
                yield from walk(enumerate(value), (*path, key), (*outer, id(value)))
            else:
                yield (*path, key), value

    # Skip TensorFlow's own tracking attributes, which start with this prefix.
    own = [item for item in vars(owner).items() if not item[0].startswith("_self_")]
    return walk(sorted(own, key=_first), path, ())


def trainable_weights_of(local_layers: Any) -> list[Any]:
    """Return the trainable weights of `local_layers`: None, a layer, or a list of layers."""
    layers = _as_list(local_layers, _is_layer, "local_layers", "Keras layer")
    for layer in layers:
        if not layer.built and not layer.weights:
            raise ValueError(
                f"The local layer '{layer.name}' has no weights yet; build the model first"
            )
    return [weight for layer in layers for weight in layer.trainable_weights]


def statistics_of(local_layers: Any) -> list[Any]:
    """Return the non-trainable variables of `local_layers`, such as moving means."""
    layers = _as_list(local_layers, _is_layer, "local_layers", "Keras layer")
    return [each for layer in layers for each in layer.non_trainable_weights if is_variable(each)]


def read_variables(local_variables: Any) -> list[Any]:
    """Return `local_variables` as a list. It may be None, a variable, or several."""
    return _as_list(local_variables, is_variable, "local_variables", "variable")


def is_variable(value: object) -> bool:
    """Return whether this is a variable of Keras 3 or of TensorFlow."""
    return hasattr(value, "assign") and hasattr(value, "trainable")


def are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Return whether two lists hold the very same objects."""
    return len(first) == len(second) and all(map(operator.is_, first, second))


def name_of(variable: Any) -> str:
    """Return what identifies a variable in a message."""
    return str(getattr(variable, "path", variable.name))


def _first(item: tuple[str, Any]) -> str:
    return item[0]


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
