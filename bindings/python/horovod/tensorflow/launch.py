"""Runs one of our ops, or adds it to a graph under the name by which the ranks match it.

Ops inside a Keras layer's call are named only by their own name and their order. Keras numbers its
layers by all that the process has made, and puts those numbers into its name scopes. So with the
default names, a rank that has built one extra model would never match the others.
"""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from typing import Any, ContextManager, Iterable, Iterator, Sequence

import tensorflow as tf
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext

from horovod.common.process_sets import ProcessSet, id_of
from horovod.tensorflow import library

_SCOPE = "HorovodLayer"
_KERAS_2 = "keras", "keras.src", "tf_keras.src"


def launch(kind: str, name: str | None, *inputs: Any, **attributes: Any) -> Any:
    """Run the op `Horovod<kind>` and return its outputs. It is named after its first input."""
    if tf.executing_eagerly():
        return _function_of(kind)(*inputs, **attributes)
    if is_compiling():
        raise NotImplementedError(
            f"Horovod{kind} cannot be compiled by XLA; only allreduce and grouped_allreduce can. "
            "Call it outside the function that has jit_compile=True, and pass the result in, or "
            "use jit_compile=False, as in model.compile(..., jit_compile=False)"
        )
    name = choose_name(kind, name, tf.nest.flatten(inputs[:1]))
    with outside_layers(name, attributes) as (own_name, own_attributes):
        return _add_node(kind, own_name, inputs, own_attributes)


def _add_node(kind: str, name: str, inputs: Sequence[Any], attributes: dict[str, Any]) -> Any:
    function, graph = _function_of(kind), tf.compat.v1.get_default_graph()
    order = graph.experimental_acd_manager  # None outside tf.function.
    if order is None or kind.startswith("BroadcastInplace"):
        return function(*inputs, name=name, **attributes)
    if kind == "Join":
        earlier = [op for op in graph.get_operations() if op.type.startswith("Horovod")]
        with tf.control_dependencies(earlier):
            order.horovod_join = function(name=name)
        return order.horovod_join
    with tf.control_dependencies([order.horovod_join] if hasattr(order, "horovod_join") else []):
        outputs = function(*inputs, name=name, **attributes)
    # Otherwise stateful ops run in program order, which may differ between ranks.
    order.run_independently(tf.nest.flatten(outputs)[0].op)
    return outputs


def is_compiling() -> bool:
    """Return whether the graph that is being built is for XLA."""
    if tf.executing_eagerly():
        return False
    return bool(GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()))


def choose_name(kind: str, name: str | None, tensors: Sequence[Any]) -> str:
    """Return a valid name for a node, by default after its input, or a group's first and last."""
    if name:
        return re.sub(r"[^A-Za-z0-9_./\-]", "_", name)
    if _is_in_layer():  # The tensors' names would contain the layers' names.
        return f"Horovod{kind}"
    ends = [*tensors[:1], *tensors[-1:]] if kind.startswith("Grouped") else tensors[:1]
    words = [f"Horovod{kind}", *(getattr(each, "name", None) or "tensor" for each in ends)]
    return re.sub(r"[^A-Za-z0-9_]", "_", "_".join(words if ends else [*words, "op"]))


def place(process_set: ProcessSet, ignore_name_scope: bool = False) -> dict[str, Any]:
    """Return an op's attributes for its process set, and for how much of its name must match."""
    return {"process_set_id": set_id(process_set), "ignore_name_scope": bool(ignore_name_scope)}


def set_id(process_set: ProcessSet) -> int:
    """Return a registered set's id, or raise the error that an op raises for an unknown set."""
    try:
        return id_of(process_set)
    except ValueError as error:
        raise tf.errors.InvalidArgumentError(None, None, str(error)) from None


def on_device(device: str) -> ContextManager[object]:
    """Return a scope that places ops on `device`. An empty string changes nothing."""
    scope: ContextManager[object] = tf.device(device) if device else contextlib.nullcontext()
    return scope


@functools.lru_cache(maxsize=None)
def _function_of(kind: str) -> Any:
    return getattr(library.ops, "horovod" + re.sub("[A-Z]", r"_\g<0>", kind).lower())


def as_group(tensors: Iterable[Any]) -> list[Any]:
    """Return the tensors of a grouped call."""
    if tf.is_tensor(tensors):
        raise TypeError("A grouped operation takes a list of tensors, not one tensor")
    return list(tensors)


def launch_by_type(
    kind: str, name: str | None, tensors: Sequence[Any], **attributes: Any
) -> list[tf.Tensor]:
    """Launch a grouped op for each type, and return the outputs in the order of `tensors`."""
    converted = list(map(tf.convert_to_tensor, tensors))
    by_type: dict[tf.DType, list[int]] = {}
    for index, tensor in enumerate(converted):
        by_type.setdefault(tensor.dtype, []).append(index)
    outputs: dict[int, tf.Tensor] = {}
    for indices in by_type.values():
        # Name it after the original tensors, since a captured one is named by a per-process
        # counter.
        own_name = choose_name(kind, name, [tensors[index] for index in indices])
        members = [converted[index] for index in indices]
        outputs.update(zip(indices, launch(kind, own_name, members, **attributes)))
    return [outputs[index] for index in range(len(converted))]


def _is_in_layer() -> bool:
    """Return whether a layer of any Keras is adding to a graph. It imports no Keras."""
    if tf.executing_eagerly():
        return False
    for package in _KERAS_2:
        module = sys.modules.get(f"{package}.engine.base_layer_utils")
        if module is not None and module.call_context().in_call:
            return True
    state = sys.modules.get("keras.src.backend.common.global_state")
    scopes = state and state.get_global_attribute("name_scope_stack")
    # Optimizers and metrics open scopes too.
    return any(hasattr(scope.caller, "compute_mask") for scope in scopes or ())


@contextlib.contextmanager
def outside_layers(name: str, attributes: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name and the attributes for an op. Inside a layer, open a scope at the root."""
    if not _is_in_layer():
        yield name, attributes
        return
    function = graph = tf.compat.v1.get_default_graph()
    while getattr(function, "is_control_flow_graph", False):
        function = function.outer_graph
    # The node that runs a branch, a loop or a layer's own tf.function has the layer's scope, and
    # TensorFlow prefixes the ops inside with its name. So ignore the scope. That is safe, since
    # such functions run one at a time.
    is_call = getattr(function, "name", None) == "call"
    is_call = is_call and tf.compat.v1.executing_eagerly_outside_functions()
    if (is_call or function is not graph) and "ignore_name_scope" in attributes:
        attributes = {**attributes, "ignore_name_scope": True}
    with function.name_scope(None):
        scope = function.unique_name(f"{_SCOPE}/{name.replace('/', '_')}{'_call' * is_call}")
    with graph.name_scope(f"{scope}/"):
        yield scope.rpartition("/")[2], attributes


def forward_name() -> str | None:
    """Return the name of the op whose gradient a tape is building, if that op was in a layer."""
    found = re.search(f"/{_SCOPE}/([^/]+)", tf.get_current_name_scope())
    return found[1] if found else None
