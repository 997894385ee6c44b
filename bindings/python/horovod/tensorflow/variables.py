"""Broadcasts variables."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Sequence

import tensorflow as tf

from horovod.common.objects import broadcast_object
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.tensorflow import library
from horovod.tensorflow.launch import choose_name, launch, on_device, set_id
from horovod.tensorflow.queries import rank_op
from horovod.tensorflow.transfers import allgather, broadcast


def unwrap(variable: Any) -> Any:
    """Return the tf.Variable inside a Keras 3 or mixed-precision variable, or the argument."""
    if not isinstance(variable, tf.Variable) and hasattr(variable, "path"):
        variable = variable.value
    inner = getattr(variable, "_variable", None)
    return inner if isinstance(inner, tf.Variable) else variable


def is_variable(value: object) -> bool:
    """Return whether `value` is a variable of TensorFlow or of Keras."""
    return isinstance(unwrap(value), tf.Variable)


def is_sharded(variable: object) -> bool:
    """Return whether this is part of a dynamic embedding of tensorflow-recommenders-addons.

    Each rank holds other rows of such a table and its slots, so they are never sent or reduced.
    """
    return any(
        cls.__name__ == "TrainableWrapper"
        or cls.__module__.startswith("tensorflow_recommenders_addons.")
        for cls in type(variable).__mro__
    )


def broadcast_(
    variables: Sequence[Any],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[tf.Tensor]:
    """Overwrite variables with the root's values in place, and return those values.

    Args:
        variables: Variables on one device, the same on every rank.
        root_rank: The rank that sends, as numbered in the whole job.
        name: The name of the graph node.
        process_set: The ranks that take part.

    Raises:
        ValueError: They are neither all resource variables, nor all reference variables of a type.
    """
    variables = _as_variables(variables)
    if not variables:
        return []
    references = {each.dtype for each in variables if not hasattr(each, "handle")}
    if references and any(references != {each.dtype} for each in variables):
        raise ValueError(
            "broadcast_ takes resource variables, or else reference variables of one type"
        )
    is_staged = library.STAGES_GPU_TENSORS and "CPU" not in variables[0].device
    has_strings = any(each.dtype.base_dtype == tf.string for each in variables)
    may_differ = not all(each.shape.is_fully_defined() for each in variables)
    if is_staged or has_strings or may_differ or not library.REACHES_VARIABLES:
        return _assign(variables, root_rank, process_set, name)
    name = choose_name("BroadcastInplace", name, variables)
    attributes = {
        "root_rank": root_rank,
        "process_set_id": set_id(process_set),
        "variable_names": [each.name for each in variables],
    }
    if references:
        return list(launch("BroadcastInplace", name, variables, **attributes))
    handles = [each.handle for each in variables]
    # TensorFlow aborts the process if the kernel meets a variable that has not been initialized.
    with tf.control_dependencies([tf.raw_ops.VariableShape(input=each) for each in handles]):
        done = launch("BroadcastInplaceResource", name, handles, **attributes)
    with tf.control_dependencies([] if tf.executing_eagerly() else [done]):
        return [each.read_value() for each in variables]


def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> tf.Operation | None:
    """Give the variables on every rank the values that they have on `root_rank`.

    Args:
        variables: The same variables on every rank. In a session, only the root's need to be
            initialized. Dynamic embeddings are skipped, and in a graph so are Keras 2's
            vocabularies.
        root_rank: The rank that sends, as numbered in the whole job.
        process_set: The ranks that take part.
        inplace: Use no memory for a second copy. The variables must then all be initialized.

    Returns:
        None when executing eagerly, and otherwise the op to run.
    """
    listed = _as_list(variables)
    if tf.executing_eagerly():
        for vocabulary in filter(_is_vocabulary, listed):
            _broadcast_vocabulary(vocabulary, root_rank, process_set)
    variables = _as_variables(
        [each for each in listed if not _is_vocabulary(each) and not is_sharded(each)]
    )
    if not inplace:
        values = _assign(variables, root_rank, process_set)
    else:
        alike: dict[object, list[Any]] = {}
        for each in variables:
            kind = hasattr(each, "handle") or each.dtype, each.dtype.base_dtype == tf.string
            alike.setdefault((each.device, kind), []).append(each)
        values = [broadcast_(group, root_rank, None, process_set) for group in alike.values()]
    return None if tf.executing_eagerly() else tf.group(values)


def broadcast_global_variables(root_rank: int) -> tf.Operation:
    """Return an op that broadcasts all global variables of a `tf.compat.v1` graph."""
    if tf.executing_eagerly():
        raise RuntimeError(
            "broadcast_global_variables does not support eager execution, which has no list of "
            "all variables; use broadcast_variables(model.variables, root_rank)"
        )
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank)


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):  # type: ignore[misc]
    """Broadcasts all global variables as soon as a monitored session has initialized them.

    Args:
        root_rank: The rank that sends its values.
        device: The device for the ops.
    """

    def __init__(self, root_rank: int, device: str = "") -> None:
        super().__init__()
        self.root_rank = root_rank
        self.device = device
        self.bcast_op: tf.Operation | None = None

    def begin(self) -> None:
        """Add the op to the default graph, unless it is there."""
        if self.bcast_op is None or self.bcast_op.graph is not tf.compat.v1.get_default_graph():
            with on_device(self.device):
                self.bcast_op = broadcast_global_variables(self.root_rank)

    def after_create_session(self, session: Any, coord: Any) -> None:
        """Run the op."""
        session.run(self.bcast_op)


def _is_vocabulary(weight: object) -> bool:
    """Return whether `weight` is a lookup table, as Keras 2 lists them among the weights."""
    return hasattr(weight, "get_tensors") and hasattr(weight, "set_weights")


def _broadcast_vocabulary(weight: Any, root_rank: int, process_set: ProcessSet) -> None:
    own = [each.numpy().tolist() for each in weight.get_tensors()]
    roots = broadcast_object(own, root_rank, "vocabulary", process_set)
    if roots != own:  # Functions that were traced with the old table cannot use a new one.
        weight.set_weights(roots)


def _as_list(variables: Iterable[Any]) -> list[Any]:
    if is_variable(variables):
        raise ValueError("Expected a list of variables, not one variable")
    return list(variables)


def _as_variables(variables: Iterable[Any]) -> list[Any]:
    unique = {id(each): each for each in map(unwrap, _as_list(variables))}
    for each in unique.values():
        if not isinstance(each, tf.Variable):
            raise ValueError(f"Expected only variables, but there is a {type(each).__name__}")
    return list(unique.values())


def _assign(
    variables: Sequence[Any], root_rank: int, process_set: ProcessSet, name: str | None = None
) -> list[tf.Tensor]:
    if tf.compat.v1.executing_eagerly_outside_functions():
        # Name them by position, since Keras's names depend on what else this process has built.
        names = [name or f"HorovodBroadcast_variable_{index}" for index in range(len(variables))]
        values = variables
    else:
        names = [choose_name("Broadcast", name, [each]) for each in variables]
        values = _read_on_root(variables, root_rank) if variables else []
    assigned = []
    for variable, value, own_name in zip(variables, values, names):
        send = broadcast if variable.shape.is_fully_defined() else _broadcast_any_shape
        assigned.append(variable.assign(send(value, root_rank, own_name, process_set=process_set)))
    return assigned


def _broadcast_any_shape(
    tensor: Any, root_rank: int, name: str, process_set: ProcessSet
) -> tf.Tensor:
    """Return the root's tensor, even if ours has another shape, through an allgather."""

    def receive(vector: tf.Tensor, name: str) -> tf.Tensor:
        length = tf.size(vector) * tf.cast(tf.equal(rank_op(), root_rank), tf.int32)
        return allgather(vector[:length], name, process_set=process_set)

    elements = receive(tf.reshape(tensor, [-1]), name)
    return tf.reshape(elements, receive(tf.shape(tensor), f"{name}_shape"))


def _read_on_root(variables: Sequence[Any], root_rank: int) -> Any:
    """Read the variables on the root. The others pass zeros, since theirs may be uninitialized."""

    def stand_in(variable: Any) -> tf.Tensor:
        shape = variable.shape if variable.shape.is_fully_defined() else [0]
        return tf.zeros(shape, variable.dtype.base_dtype)

    return branch(
        tf.equal(rank_op(), root_rank),
        lambda: [each.read_value() for each in variables],
        lambda: list(map(stand_in, variables)),
    )


def branch(condition: tf.Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """Like `tf.cond`, but safe for reference variables.

    Control flow v2 reads those before the branch, and cannot write them.
    """
    was_new = tf.compat.v1.control_flow_v2_enabled() and not tf.inside_function()
    if was_new:
        tf.compat.v1.disable_control_flow_v2()
    try:
        return tf.compat.v1.cond(condition, if_true, if_false, strict=True)
    finally:
        if was_new:
            tf.compat.v1.enable_control_flow_v2()
