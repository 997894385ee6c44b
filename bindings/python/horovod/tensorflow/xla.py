"""The ops for functions with `jit_compile=True`. They are the custom calls of xla.h."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from horovod.common.reduce_ops import Average, Sum
from horovod.tensorflow import library

# A variable for each device. Each call reads it and writes it back, and so waits for the previous
# call, even in another function. The calls block, so ranks would deadlock if XLA ordered them
# differently.
_tokens: dict[str, Any] = {}


def allreduce(tensors: Sequence[tf.Tensor], name: str, **attributes: Any) -> list[tf.Tensor]:
    """Return the reduced tensors. The attributes are those of the op `HorovodAllreduce`."""
    _require_custom_calls()
    for tensor in tensors:
        if not tensor.shape.is_fully_defined():
            raise ValueError(
                f"Under jit_compile=True an allreduce needs its shape while it is traced, but "
                f"'{name}' has {tensor.shape}. Use tf.ensure_shape, or jit_compile=False"
            )

    def reduce(inputs: Sequence[tf.Tensor], name: str) -> list[tf.Tensor]:
        @tf.custom_gradient  # type: ignore[untyped-decorator]
        def call(*values: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., list[tf.Tensor]]]:
            return _emit(values, name, attributes), differentiate

        def differentiate(*gradients: tf.Tensor) -> list[tf.Tensor]:
            if attributes["reduce_op"] not in (Average, Sum):
                raise NotImplementedError(
                    "Under XLA only Sum and Average have a gradient; use jit_compile=False"
                )
            shaped = [
                tf.zeros_like(tensor)
                if each is None
                else tf.ensure_shape(tf.cast(each, tensor.dtype), tensor.shape)
                for each, tensor in zip(gradients, inputs)
            ]
            return reduce(shaped, f"{name}_gradient")

        return list(call(*inputs))

    return reduce(tensors, name)


def step(
    name: str,
    layout: int,
    complaint: str = "",
    process_set_id: int = 0,
    ignore_name_scope: bool = False,
) -> None:
    """Fail the program on all ranks, before any later allreduce, if their layouts differ.

    The arguments are the attributes of the op `HorovodStep`.
    """
    _require_custom_calls()
    name = _unique_name(name, ignore_name_scope)
    _custom_call("horovod_step", f"{process_set_id} {layout} {name}\n{complaint}", [])


def most_rows(vector: tf.Tensor) -> tf.Tensor:
    """Return the length of `vector`, or XLA's upper bound if it is dynamic, as after `unique`."""
    # Old versions of TensorFlow lack it.
    from tensorflow.compiler.tf2xla.ops.gen_xla_ops import xla_remove_dynamic_dimension_size

    return tf.size(xla_remove_dynamic_dimension_size(vector, 0))


def variable_handle(
    by_device: dict[str, Any], initial_shape: Sequence[int], **options: Any
) -> tf.Tensor | None:
    """Return the handle of this device's variable in `by_device`, creating it as zeros.

    In a session the result is None, since nobody would initialize the variable.
    """
    with tf.init_scope():
        if not tf.executing_eagerly():
            return None
        # Unlike tf.Variable, this class may be called in any trace. It is placed on the current
        # device.
        variable = ResourceVariable(tf.zeros(initial_shape), trainable=False, **options)
        return by_device.setdefault(variable.device, variable).handle


def _require_custom_calls() -> None:
    if not library.HAS_CUSTOM_CALLS:
        raise NotImplementedError(
            f"The XLA of TensorFlow {tf.__version__} cannot call Horovod; use jit_compile=False"
        )


def _unique_name(name: str, ignore_name_scope: bool) -> str:
    name = tf.compat.v1.get_default_graph().unique_name(name)
    return name.rpartition("/")[2] if ignore_name_scope else name


def _emit(tensors: Sequence[tf.Tensor], name: str, attributes: dict[str, Any]) -> list[tf.Tensor]:
    keys = "process_set_id", "reduce_op", "prescale_factor", "postscale_factor"
    words = [*(attributes[key] for key in keys), len(tensors)]
    for tensor in tensors:
        words += [tensor.dtype.as_datatype_enum, tensor.shape.rank, *tensor.shape]
    words.append(_unique_name(name, attributes["ignore_name_scope"]))
    # Flatten, since XLA chooses the memory order of a tensor's axes.
    vectors = [tf.reshape(each, [-1]) for each in tensors]
    results = _custom_call("horovod_allreduce", " ".join(map(str, words)), vectors)
    return [tf.reshape(result, tensor.shape) for result, tensor in zip(results, tensors)]


def _custom_call(target: str, configuration: str, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    # Old versions of TensorFlow lack it.
    from tensorflow.compiler.tf2xla.ops.gen_xla_ops import xla_custom_call_v2

    handle = variable_handle(_tokens, (), name="horovod_xla_token")
    token = (
        tf.zeros(())
        if handle is None
        else tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)
    )
    operands = [*tensors, tf.ensure_shape(token, ())]
    *results, token = xla_custom_call_v2(
        operands=operands,
        call_target_name=target,
        backend_config=configuration,
        has_side_effect=True,
        result_dtypes=[each.dtype for each in operands],
        result_shapes=[each.shape for each in operands],
    )
    if handle is not None:
        tf.raw_ops.AssignVariableOp(resource=handle, value=token)
    return list(results)
