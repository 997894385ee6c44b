"""The state of a layer that is not in its variables, such as statistics and vocabularies.

A checkpoint restores this state. A traced function holds it as constants, and so must be traced
again when it changes.
"""

from __future__ import annotations

import pathlib
import tempfile
import weakref
from typing import Any, Callable, Dict, Optional, Sequence

import numpy as np

from horovod._keras.backends import backend
from horovod._keras.layers import Path, is_variable, layers_of
from horovod._keras.library import PACKAGES, is_keras_3, keras_of
from horovod.common.layout import rank
from horovod.common.objects import broadcast_object
from horovod.common.process_sets import ProcessSet

# Arrays by name, or None for a layer that has no state yet.
_State = Optional[Dict[str, Any]]

_SAVING_HOOKS = "save_own_variables", "load_own_variables", "save_assets", "load_assets"

# A cache by lookup table. A table never changes, and reading a large one at every commit is too
# slow.
_vocabularies: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def read(model: Any, local: Sequence[Any] = ()) -> dict[Path, _State]:
    """Return a copy of each layer's state, except for layers with a variable in `local`."""
    if backend.global_variables() is not None:  # Constants in a session's graph cannot change.
        return {}
    excluded, states = set(map(backend.key_of, local)), {}
    for path, layer in layers_of(model).items():
        accessors = _accessors_of(layer)
        if accessors and excluded.isdisjoint(map(backend.key_of, _weights_of(layer))):
            states[path] = accessors[0](layer)
    return states


def write(model: Any, states: dict[Path, _State], local: Sequence[Any] = ()) -> None:
    """Load a result of `read`. Functions are traced again only if something has changed."""
    layers, present = layers_of(model), read(model, local)
    changed = [path for path, state in present.items() if _differs(state, states.get(path))]
    for path in changed:
        _accessors_of(layers[path])[1](layers[path], states[path])
    if changed:
        backend.retrace(list(layers.values()))


def broadcast(
    model: Any, root_rank: int, local: Sequence[Any], process_set: ProcessSet
) -> str | None:
    """Load the root's state into the layers. Return this rank's error message, or None."""
    if rank() == root_rank:
        _finalize_statistics(model)
    own = read(model, local) if rank() == root_rank else None
    states = broadcast_object(own, root_rank, "keras.layers", process_set)
    try:
        if own is None:
            write(model, states, local)
    except Exception as error:  # The other ranks are waiting, and must raise too.
        return f"a layer of rank {rank()} refuses the state of rank {root_rank}: {error!r}"
    return None


def _differs(present: _State, wanted: _State) -> bool:
    if wanted is None or present is None:
        return wanted is not None
    return present.keys() != wanted.keys() or not all(
        value is wanted[name] or np.array_equal(value, wanted[name])
        for name, value in present.items()
    )


def _accessors_of(layer: Any) -> tuple[Callable[..., Any], ...]:
    """Return the functions that read and write a layer's state, or nothing."""
    library = keras_of(layer)
    if library is None:
        return ()
    if isinstance(layer, library.layers.Normalization):
        return _read_statistics, _write_statistics
    if isinstance(layer, (library.layers.StringLookup, library.layers.IntegerLookup)):
        return _read_vocabulary, _write_vocabulary
    if isinstance(layer, library.layers.Discretization):
        return _read_boundaries, _write_boundaries
    wraps_module = isinstance(layer, getattr(library.layers, "TorchModuleWrapper", ()))
    if wraps_module or any(_overrides(layer, hook) for hook in _SAVING_HOOKS):
        return _save, _load
    return (_read_weights, _write_and_finalize) if _overrides(layer, "finalize_state") else ()


def _overrides(layer: Any, method: str) -> bool:
    module = getattr(getattr(type(layer), method, None), "__module__", None)
    return module is not None and module.partition(".")[0] not in PACKAGES


def _weights_of(layer: Any) -> list[Any]:
    return list(filter(is_variable, layer.weights)) if layer.built else []


def _to_numpy(value: Any) -> Any:
    if is_variable(value):
        return backend.read([value])[0]
    if isinstance(value, str):  # A checkpoint returns it as bytes.
        value = value.encode()
    return np.array(value.detach().cpu() if hasattr(value, "detach") else value)


def _read_weights(layer: Any) -> _State:
    values = backend.read(_weights_of(layer))
    return {str(index): value for index, value in enumerate(values)} if layer.built else None


def _write_and_finalize(layer: Any, state: dict[str, Any]) -> None:
    if layer.built:
        backend.write(_weights_of(layer), list(state.values()))
        layer.finalize_state()


def _finalize_statistics(model: Any) -> None:
    """Have each Normalization use its variables' current values, as it does after loading."""
    before = {
        layer: _read_statistics(layer)
        for layer in layers_of(model).values()
        if _read_statistics in _accessors_of(layer) and backend.global_variables() is None
    }
    for layer in before:
        layer.finalize_state()
    if any(_differs(state, _read_statistics(layer)) for layer, state in before.items()):
        backend.retrace(list(layers_of(model).values()))


def _read_statistics(layer: Any) -> _State:
    if not layer.built:
        return None
    # Statistics that were given to the constructor are in no variable.
    names = ["mean", "variance"]
    names += [] if layer.input_mean is None else ["input_mean", "input_variance"]
    library = keras_of(layer)
    convert = library.ops.convert_to_numpy if is_keras_3(library) else np.array
    try:
        return {name: convert(getattr(layer, name)) for name in names}
    except (NotImplementedError, TypeError):  # A symbolic build leaves tensors without values.
        return None


def _write_statistics(layer: Any, state: dict[str, Any]) -> None:
    if not layer.built:  # `adapt` has built only the root's.
        layer.build(state["mean"].shape)
    library = keras_of(layer)
    convert = library.ops.convert_to_tensor if is_keras_3(library) else library.backend.constant
    for name in "mean", "variance":
        setattr(layer, name, convert(state[name], layer.compute_dtype))
        if layer.input_mean is not None:
            setattr(layer, f"input_{name}", state.get(f"input_{name}", state[name].squeeze()))


def _read_vocabulary(layer: Any) -> _State:
    table = layer.lookup_table
    if int(table.size()) == 0:
        return None
    if table not in _vocabularies:
        _vocabularies[table] = np.array(layer.get_vocabulary(), object)
    state = {"vocabulary": _vocabularies[table]}
    if layer.output_mode == "tf_idf":  # The weights may be padded.
        state["idf_weights"] = layer.idf_weights.numpy()[: len(state["vocabulary"])]
    return state


def _write_vocabulary(layer: Any, state: dict[str, Any]) -> None:
    vocabulary = np.array(state["vocabulary"].tolist())
    # Otherwise it refuses another length, even if no weight depends on it.
    layer._frozen_vocab_size = None
    layer.set_vocabulary(vocabulary, state.get("idf_weights"))
    if layer.input_vocabulary is not None:  # Saving the model reads this attribute.
        layer.input_vocabulary, layer.input_idf_weights = vocabulary, state.get("idf_weights")


def _read_boundaries(layer: Any) -> _State:
    boundaries = layer.bin_boundaries
    return None if boundaries is None else {"boundaries": np.array(list(boundaries))}


def _write_boundaries(layer: Any, state: dict[str, Any]) -> None:
    layer.bin_boundaries = state["boundaries"].tolist()
    if getattr(layer, "input_bin_boundaries", None) is not None:  # Keras 2 saves these.
        layer.input_bin_boundaries = layer.bin_boundaries


def _save(layer: Any) -> _State:
    """Return what a layer's own methods would save. The keys of files start with a slash."""
    if not layer.built:
        return None
    store: dict[str, Any] = {}
    if hasattr(layer, "save_own_variables"):
        layer.save_own_variables(store)
    state = {str(name): _to_numpy(value) for name, value in store.items()}
    if _overrides(layer, "save_assets"):
        with tempfile.TemporaryDirectory() as folder:
            layer.save_assets(folder)
            for file in filter(pathlib.Path.is_file, pathlib.Path(folder).rglob("*")):
                state[f"/{file.relative_to(folder)}"] = np.fromfile(file, np.uint8)
    return state


def _load(layer: Any, state: dict[str, Any]) -> None:
    if not layer.built:
        return
    if hasattr(layer, "load_own_variables"):
        layer.load_own_variables({key: each.copy() for key, each in state.items() if key[0] != "/"})
    if _overrides(layer, "load_assets"):
        with tempfile.TemporaryDirectory() as folder:
            for name in (each for each in state if each[0] == "/"):
                file = pathlib.Path(folder + name)
                file.parent.mkdir(parents=True, exist_ok=True)
                state[name].tofile(file)
            layer.load_assets(folder)
