"""Finds and broadcasts the state of a model and its optimizers."""

from __future__ import annotations

import itertools
from typing import Any, Iterable, Iterator, Sequence

from horovod._keras import layer_state
from horovod._keras.backends import backend
from horovod._keras.layers import Path, attributes_of, is_variable, layers_of, name_of
from horovod._keras.library import PACKAGES, is_keras_3, keras_of, package_of
from horovod._keras.optimizer import internals
from horovod._keras.optimizer.mixin import distribution_of
from horovod.common.exceptions import PermanentHorovodInternalError
from horovod.common.layout import rank
from horovod.common.objects import allgather_object_in, broadcast_object
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.numpy.buffers import is_opaque
from horovod.numpy.collectives import broadcast


def optimizers_in(optimizer: Any) -> list[Any]:
    """Return the Keras optimizers in a model's `optimizer`, which may be a list."""
    candidates = optimizer if isinstance(optimizer, (list, tuple)) else [optimizer]
    return [each for each in candidates if internals.is_optimizer(each)]


def optimizers_of(model: Any, more: Sequence[Any] = ()) -> list[Any]:
    """Return the optimizers that a model or its layers hold, and those in `more`, each once.

    A nested optimizer, as in a LossScaleOptimizer or a MultiOptimizer, follows its owner.
    """
    return list({id(each): each for _, each in _walk_optimizers(model, more)}.values())


def training_optimizers_of(model: Any) -> list[Any]:
    """Return the optimizers that `fit` may use."""
    if has_own_step(model):
        return optimizers_of(model)
    walk = _walk_from((((), each) for each in optimizers_in(getattr(model, "optimizer", None))), [])
    return list({id(each): each for _, each in walk}.values())


def has_own_step(model: Any) -> bool:
    """Return whether the user defines `train_step`. It may reduce in any way, as with a tape."""
    step = getattr(model, "train_step", None)
    return (
        step is not None and str(getattr(step, "__module__", "")).partition(".")[0] not in PACKAGES
    )


def local_variables_of(optimizers: Iterable[Any]) -> list[Any]:
    """Return the variables that these optimizers do not reduce."""
    distributions = filter(None, map(distribution_of, optimizers))
    return [variable for each in distributions for variable in each.local_variables]


def weights_of(model: Any) -> list[Any]:
    """Return the variables of a model's layers. Before it is built, there may be none."""
    try:
        weights = list(model.weights)
    except ValueError:  # Keras 2 refuses to list those of an unbuilt model.
        return []
    if is_keras_3(keras_of(model)):  # Keras 3 does not list a layer's plain tf.Variables.
        weights += [
            value
            for layer in layers_of(model).values()
            if package_of(type(layer)) not in PACKAGES
            for _, value in attributes_of(layer)
            if is_variable(value) and not hasattr(value, "path")
        ]
    # Keras 2 also counts the vocabulary of a lookup layer among the weights.
    return _without(filter(is_variable, weights), ())


def variables_of(weights: Sequence[Any], optimizers: Sequence[Any]) -> list[Any]:
    """Return these weights and the optimizers' variables, in an order that all ranks share."""
    listed = list(weights)
    # List the slots in the order of their weights, since loading a checkpoint creates them in
    # another order.
    listed += [slot for each in optimizers for slot in internals.slots_of(each, weights)]
    listed += [variable for each in optimizers for variable in internals.state_of(each)]
    listed += [each for one in _accumulators_of(optimizers) for each in (one.counter, *one.sums)]
    return _without(itertools.filterfalse(backend.is_sharded, listed), ())


def find_slots(model: Any, more: Sequence[Any]) -> dict[Path, list[int]]:
    """Return, for each optimizer, the positions of the weights that it has slots for."""
    weights = weights_of(model)
    return {
        path: internals.built_for(each, weights) for path, each in _walk_optimizers(model, more)
    }


def build_slots(model: Any, more: Sequence[Any], slots: dict[Path, list[int]]) -> None:
    """Create the slots of a result of `find_slots`, as far as the model has those weights."""
    weights = weights_of(model)
    for path, optimizer in _walk_optimizers(model, more):
        if slots.get(path) and max(slots[path]) < len(weights):
            internals.build(optimizer, [weights[each] for each in slots[path]])


def broadcast_model(
    model: Any,
    root_rank: int,
    local: Sequence[Any] = (),
    process_set: ProcessSet = global_process_set,
    *,
    optimizers: Sequence[Any] = (),
    variables: Sequence[Any] = (),
) -> None:
    """Copy everything that a checkpoint would hold from the root's model and optimizers.

    Each rank keeps the variables in `local` and their slots, its shards of dynamic embeddings, its
    metrics, random seeds and recurrent states, and its accumulated gradients. If a layer's
    constants change, the model may get a new `train_function`, `test_function` and
    `predict_function`.

    Args:
        model: The model. It may be in the middle of `fit`.
        root_rank: The rank that sends, as numbered in the whole job.
        local: The variables that stay unchanged.
        process_set: The ranks that take part.
        optimizers: Further optimizers to broadcast.
        variables: Further variables to broadcast.

    Raises:
        PermanentHorovodInternalError: The models differ. Every rank raises it.
    """
    backend.finish_steps()
    backend.fetch_variables(model)
    local = [*local, *filter(backend.is_sharded, weights_of(model))]
    complaint = layer_state.broadcast(model, root_rank, local, process_set)
    weights = weights_of(model)
    shared = _build_alike(model, optimizers, weights, root_rank, process_set)
    own = [*local, *transient_variables_of(model)]
    own += [slot for each in shared for slot in internals.slots_of(each, local)]
    own += [total for each in _accumulators_of(shared) for total in each.sums]
    listed = _without([*variables_of(weights, shared), *variables], own)
    broadcast_variables(listed, root_rank, process_set, complaint)


def broadcast_variables(
    variables: Sequence[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    complaint: str | None = None,
) -> None:
    """Assign the root's values, which are sent through host memory one at a time.

    Every rank raises instead if the variables differ in shape or type, or if any rank passes an
    error message as `complaint`.
    """
    difference = _compare(variables, root_rank, process_set)
    complaints = allgather_object_in(process_set, complaint or difference, "keras.variables")
    if any(complaints):
        raise PermanentHorovodInternalError(
            f"The ranks' variables cannot be broadcast: {next(filter(None, complaints))}. Build "
            "and compile the same model on every rank, with vocabularies of one size where a "
            "weight depends on it, or name the variables that differ as local ones"
        )
    if len(complaints) == 1:
        return
    for variable in variables:
        (value,) = backend.read([variable])
        if not is_opaque(value) and _shape_of(variable) == value.shape:
            value = broadcast(value, root_rank, "keras.variable", process_set)
        else:
            value = broadcast_object(value, root_rank, "keras.variable", process_set)
        if rank() != root_rank:
            backend.write([variable], [value])


def _walk_optimizers(model: Any, more: Sequence[Any]) -> Iterator[tuple[Path, Any]]:
    """Yield each optimizer with each of its paths. The caller may build it during the walk."""
    for path, layer in layers_of(model).items():
        yield from _walk_from(attributes_of(layer, path), [])
    yield from _walk_from((((index,), each) for index, each in enumerate(more)), [])


def _walk_from(places: Iterable[tuple[Path, Any]], outer: list[Any]) -> Iterator[tuple[Path, Any]]:
    for path, value in places:
        if internals.is_optimizer(value) and not any(value is each for each in outer):
            yield path, value
            yield from _walk_from(attributes_of(value, path), [*outer, value])


def _build_alike(
    model: Any, more: Sequence[Any], weights: Sequence[Any], root_rank: int, process_set: ProcessSet
) -> list[Any]:
    """Create the slots that another rank has, and return the optimizers that every rank has."""
    trainable = list(model.trainable_variables) if weights else []

    def describe(optimizer: Any) -> Any:
        positions = internals.built_for(optimizer, weights)
        # The ranks may have different numbers of local variables, which shifts the positions.
        is_whole = [id(weights[each]) for each in positions] == list(map(id, trainable))
        return "trainable" if positions and is_whole else positions

    own = {path: describe(each) for path, each in _walk_optimizers(model, more)}
    plans = dict(allgather_object_in(process_set, (rank(), own), "keras.optimizers"))
    for path, optimizer in _walk_optimizers(model, more):
        plan: Any = next(filter(None, (plans[each].get(path) for each in (root_rank, *plans))), [])
        if plan == "trainable" and trainable:
            internals.build(optimizer, trainable)
        elif plan != "trainable" and plan and max(plan) < len(weights):
            internals.build(optimizer, [weights[each] for each in plan])
    built = dict(_walk_optimizers(model, more))
    paths = allgather_object_in(process_set, set(built), "keras.optimizers")
    return [each for path, each in built.items() if all(path in theirs for theirs in paths)]


def _accumulators_of(optimizers: Iterable[Any]) -> list[Any]:
    distributions = filter(None, map(distribution_of, optimizers))
    return [each.accumulator for each in distributions if each.accumulator is not None]


def transient_variables_of(model: Any) -> list[Any]:
    """Return the variables that depend on this rank's last batches: metrics and RNN states."""
    recurrent = [each for each in layers_of(model).values() if hasattr(each, "cell")]
    states = [
        value
        for layer in recurrent
        for path, value in attributes_of(layer)
        if path[0] in ("states", "_states") and is_variable(value)
    ]
    return [*states, *(variable for metric in model.metrics for variable in metric.variables)]


def _without(variables: Iterable[Any], excluded: Iterable[Any]) -> list[Any]:
    """Return each variable once, unless it is excluded."""
    by_key = {backend.key_of(each): each for each in variables}
    for variable in excluded:
        by_key.pop(backend.key_of(variable), None)
    return list(by_key.values())


def _shape_of(variable: Any) -> tuple[int | None, ...] | None:
    return None if getattr(variable.shape, "rank", 0) is None else tuple(variable.shape)


def _compare(variables: Sequence[Any], root_rank: int, process_set: ProcessSet) -> str | None:
    """Describe the first variable whose shape or type is not that of the root's."""
    kinds = [f"{_shape_of(each)} {getattr(each.dtype, 'name', each.dtype)}" for each in variables]
    expected = broadcast_object(kinds, root_rank, "keras.variables", process_set)
    for variable, own, roots in itertools.zip_longest(variables, kinds, expected):
        if own != roots:
            mine = "nothing" if own is None else f"'{name_of(variable)}' of {own}"
            return f"rank {rank()} has {mine} where rank {root_rank} has {roots or 'nothing'}"
    return None
