"""Registers the gradients of our ops. Each gradient is itself a collective on the same ranks."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import tensorflow as tf

from horovod.common.reduce_ops import Adasum, Average, Max, Min, Product, Sum
from horovod.tensorflow.launch import forward_name, launch, launch_by_type
from horovod.tensorflow.queries import rank_op, size_op

_SPEC_ATTRIBUTES = "reduce_op", "prescale_factor", "postscale_factor"


def _launch_for_gradient(
    op: Any,
    kind: str,
    step: str,
    *inputs: Any,
    launcher: Callable[..., Any] = launch,
    **attributes: Any,
) -> Any:
    """Launch an op as part of the gradient of `op`. Under a tape, `op` has no name."""
    name = getattr(op, "name", None) or forward_name()
    where = {key: op.get_attr(key) for key in ("process_set_id", "ignore_name_scope")}
    own_name = name and f"{name.rpartition('/')[2]}_{step}"
    return launcher(kind, own_name, *inputs, **where, **attributes)


def _dense(op: Any, gradients: Sequence[Any]) -> list[tf.Tensor]:
    return [
        tf.zeros_like(output)
        if gradient is None
        else tf.cast(tf.convert_to_tensor(gradient), output.dtype)
        for gradient, output in zip(gradients, op.outputs)
    ]


def _combine(op: Any, gradients: Sequence[Any], reduce_op: int) -> Any:
    return _launch_for_gradient(
        op, "GroupedAllreduce", "gradient", _dense(op, gradients), reduce_op=reduce_op
    )


def _own_position(op: Any) -> tf.Tensor:
    own = rank_op()
    return tf.argmax(
        tf.equal(_launch_for_gradient(op, "Allgather", "ranks", [own]), own), output_type=tf.int32
    )


def _allreduce(op: Any, *gradients: Any) -> Any:
    spec = {key: op.get_attr(key) for key in _SPEC_ATTRIBUTES}
    if spec["reduce_op"] in (Average, Sum):
        return _launch_for_gradient(
            op, "GroupedAllreduce", "gradient", _dense(op, gradients), **spec
        )
    if spec["reduce_op"] == Adasum and "GPU" in op.outputs[0].device:
        raise NotImplementedError("On GPUs, Adasum has no gradient; pass device_dense='/CPU:0'")
    # The reduction is not linear, so differentiate a local repeat of it on all ranks' inputs.
    totals = _combine(op, gradients, Sum)
    inputs = _launch_for_gradient(
        op, "GroupedAllgather", "inputs", [each[None] for each in op.inputs]
    )
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        results = [
            spec["postscale_factor"]
            * _reduce_rows(spec["reduce_op"], spec["prescale_factor"] * rows)
            for rows in inputs
        ]
    own = _own_position(op)
    return [tf.convert_to_tensor(each)[own] for each in tape.gradient(results, inputs, totals)]


def _step(op: Any, *gradients: Any) -> Any:
    spec = {key: op.get_attr(key) for key in _SPEC_ATTRIBUTES}
    dense = _dense(op, gradients[:-1])
    return _launch_for_gradient(
        op, "GroupedAllreduce", "gradient", dense, launcher=launch_by_type, **spec
    )


def _reduce_rows(reduce_op: int, rows: tf.Tensor) -> tf.Tensor:
    if reduce_op != Adasum:
        return {Min: tf.reduce_min, Max: tf.reduce_max, Product: tf.reduce_prod}[reduce_op](rows, 0)
    level = tf.reshape(rows, [tf.shape(rows)[0], -1])
    _, level = tf.while_loop(
        lambda count, _: count > 1,
        lambda count, level: (count // 2, _adasum(level[0::2], level[1::2])),
        (tf.shape(rows)[0], level),
        shape_invariants=(tf.TensorShape(()), tf.TensorShape((None, None))),
    )
    return tf.reshape(level, tf.shape(rows)[1:])


def _adasum(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    ab, aa, bb = (tf.reduce_sum(each, 1, keepdims=True) for each in (a * b, a * a, b * b))
    return (1 - tf.math.divide_no_nan(ab, 2 * aa)) * a + (1 - tf.math.divide_no_nan(ab, 2 * bb)) * b


def _allgather(op: Any, *gradients: Any) -> list[tf.Tensor]:
    own_rows = tf.stack([tf.shape(each)[0] for each in op.inputs])
    all_rows = _launch_for_gradient(op, "Allgather", "rows", own_rows[None])
    starts = tf.reduce_sum(all_rows[: _own_position(op)], 0)
    return [
        average[starts[index] : starts[index] + own_rows[index]]
        for index, average in enumerate(_combine(op, gradients, Average))
    ]


def _broadcast(op: Any, gradient: Any) -> tf.Tensor:
    (average,) = _combine(op, [gradient], Average)
    return tf.where(tf.equal(rank_op(), op.get_attr("root_rank")), average, tf.zeros_like(average))


def _alltoall(op: Any, gradient: Any, _: Any) -> tuple[tf.Tensor, None]:
    returned, _ = _launch_for_gradient(
        op, "Alltoall", "gradient", *_dense(op, [gradient]), op.outputs[1]
    )
    unsent = tf.zeros_like(op.inputs[0][tf.shape(returned)[0] :])
    return tf.concat([returned, unsent], 0), None


def _reducescatter(op: Any, *gradients: Any) -> list[tf.Tensor]:
    gathered = _launch_for_gradient(op, "GroupedAllgather", "gradient", _dense(op, gradients))
    factor = op.get_attr("prescale_factor") * op.get_attr("postscale_factor")
    if op.get_attr("reduce_op") == Sum:
        factor *= tf.cast(size_op(op.get_attr("process_set_id")), gathered[0].dtype)
    return [each * factor for each in gathered]


def register() -> None:
    """Register the gradients. Call this only once."""
    for kind, function in {
        "Allreduce": _allreduce,
        "GroupedAllreduce": _allreduce,
        "Step": _step,
        "Allgather": _allgather,
        "GroupedAllgather": _allgather,
        "Broadcast": _broadcast,
        "Alltoall": _alltoall,
        "Reducescatter": _reducescatter,
        "GroupedReducescatter": _reducescatter,
    }.items():
        tf.RegisterGradient(f"Horovod{kind}")(function)
    for kind in (
        *("BroadcastInplace", "BroadcastInplaceResource", "Join"),
        *("Size", "ProcessSetIncluded", "Rank", "LocalRank", "LocalSize"),
    ):
        tf.no_gradient(f"Horovod{kind}")
