"""Keras 2 and Keras 3 on TensorFlow, which may be in graph mode under Keras 2."""

from __future__ import annotations

from typing import Any, Callable, ContextManager, Sequence

import numpy as np
import tensorflow as tf

import horovod.tensorflow as hvd
from horovod._keras.backends.interface import Backend, Function, Reducer
from horovod._keras.layers import steps_per_execution
from horovod._keras.library import is_keras_3, keras
from horovod._keras.settings import Settings
from horovod.common.process_sets import ProcessSet
from horovod.tensorflow import provenance
from horovod.tensorflow.gradients import GradientReducer
from horovod.tensorflow.variables import is_sharded, unwrap

_v1 = tf.compat.v1


class _TensorFlow(Backend):
    compression = hvd.Compression

    def make_reducer(self, settings: Settings, rates: Callable[[], Sequence[Any]]) -> Reducer:
        options = dict(vars(settings))
        del options["backward_passes_per_step"], options["average_aggregated_gradients"]
        return GradientReducer(**options, rates=rates)

    def allreduce(
        self, value: Any, name: str | None, op: int, pre: float, post: float, compression: Any
    ) -> Any:
        scales: dict[str, Any] = {"prescale_factor": pre, "postscale_factor": post}
        tensor = _tensor(value)
        return _evaluate(hvd.allreduce(tensor, compression=compression, op=op, name=name, **scales))

    def allgather(self, value: Any, name: str | None) -> Any:
        return _evaluate(hvd.allgather(_tensor(value), name=name))

    def broadcast(self, value: Any, root_rank: int, name: str | None) -> Any:
        return _evaluate(hvd.broadcast(_tensor(value), root_rank, name=name))

    def reducescatter(self, value: Any, name: str | None, op: int) -> Any:
        return _evaluate(hvd.reducescatter(_tensor(value), op=op, name=name))

    def run_elastically(self, func: Callable[..., Any]) -> Callable[..., Any]:
        return hvd.elastic.run(func)

    def skip_step(self, model: Any, arguments: Sequence[Any], logs: Any) -> Any:
        (batches,) = arguments
        next(batches)
        for _ in range(steps_per_execution(model) - 1):
            next(batches, None)
        return logs

    def as_written(self, function: Function) -> Function:
        unconverted: Function = tf.autograph.experimental.do_not_convert(function)
        return unconverted

    def key_of(self, variable: Any) -> int:
        return id(unwrap(variable))

    def is_sharded(self, variable: Any) -> bool:
        return is_sharded(variable)

    def read(self, variables: Sequence[Any]) -> list[Any]:
        if _is_graph_mode():
            values = _v1.keras.backend.batch_get_value(variables)
        else:
            values = [unwrap(variable).numpy() for variable in variables]
        # NumPy's own type for bytes would drop trailing zeros.
        return [np.asarray(each, object if isinstance(each, bytes) else None) for each in values]

    def write(self, variables: Sequence[Any], arrays: Sequence[Any]) -> None:
        if _is_graph_mode():
            _v1.keras.backend.batch_set_value(list(zip(variables, arrays)))
        else:
            super().write([unwrap(variable) for variable in variables], arrays)

    def global_variables(self) -> list[Any] | None:
        return _v1.global_variables() if _is_graph_mode() else None

    def retrace(self, layers: Sequence[Any]) -> None:
        for layer in layers:
            # A method with @tf.function keeps a function for each instance.
            for member in (each for cls in type(layer).__mro__ for each in vars(cls).values()):
                if isinstance(member, tf.types.experimental.GenericFunction):
                    member._descriptor_cache.pop(layer, None)
            for kind in "train", "test", "predict":
                if getattr(layer, f"{kind}_function", None) is not None:
                    getattr(layer, f"make_{kind}_function")(force=True)

    def outside_step(self) -> ContextManager[Any]:
        scope: ContextManager[Any] = tf.init_scope()
        return scope

    def new_variable(self, shape: Sequence[int], dtype: Any, name: str) -> Any:
        with tf.init_scope():
            zeros = tf.zeros(shape, dtype)
            if tf.executing_eagerly():
                return tf.Variable(zeros, trainable=False, name=name)
            # Keep it out of the global variables, which are broadcast and saved.
            places = [_v1.GraphKeys.LOCAL_VARIABLES]
            variable = _v1.Variable(zeros, False, places, name=name, use_resource=True)
            if not is_keras_3(keras):
                # So that Keras's session initializes it.
                keras.__internal__.backend.track_variable(variable)
            return variable

    def densify(self, gradient: Any, is_allowed: bool) -> Any:
        if isinstance(gradient, tf.IndexedSlices) and not is_allowed:
            raise ValueError(
                "With backward_passes_per_step above 1, gradients that are IndexedSlices need "
                "sparse_as_dense=True"
            )
        return tf.convert_to_tensor(gradient)

    def after(self, *updates: Any) -> ContextManager[Any]:
        # Outside graph mode, TensorFlow keeps the program's order by itself.
        needed = [each for each in updates if each is not None] if _is_graph_mode() else []
        scope: ContextManager[Any] = tf.control_dependencies(needed)
        return scope

    def snapshot(self, variable: Any) -> Any:
        return unwrap(variable).read_value()

    def clear(self, variable: Any) -> Any:
        return variable.assign(tf.zeros(variable.shape, variable.dtype), read_value=False)

    def is_traced(self, tensor: Any) -> bool:
        return not tf.executing_eagerly()

    def select(self, condition: Any, then: Any, otherwise: Any) -> Any:
        return tf.where(condition, then, otherwise)

    def reductions_by_tapes(self, variables: Sequence[Any]) -> list[tuple[Any, ProcessSet | None]]:
        pairs = ((each, provenance.last_reduction(unwrap(each))) for each in variables)
        return [(each, reduction.process_set) for each, reduction in pairs if reduction]

    def branch(
        self,
        condition: Any,
        then: Callable[[], Any],
        otherwise: Callable[[], Any],
        state: Sequence[Any],
    ) -> Any:
        def finish(updates: list[Any]) -> Any:
            with self.after(*updates):
                return tf.constant(True)

        return tf.cond(condition, lambda: finish(then()), lambda: finish(otherwise()))

    def differentiate(
        self, loss: Any, var_list: Any, grad_loss: Any, tape: Any, scale: Callable[[Any], Any]
    ) -> list[tuple[Any, Any]]:
        if tape is None and not callable(loss):
            raise ValueError("Pass the tape that recorded the loss, or a function that computes it")
        with tape or tf.GradientTape() as recording:
            if callable(loss) and not callable(var_list):
                recording.watch([unwrap(each) for each in tf.nest.flatten(var_list)])
            scaled = scale(loss() if callable(loss) else loss)
        variables = tf.nest.flatten(var_list() if callable(var_list) else var_list)
        return list(zip(recording.gradient(scaled, variables, grad_loss), variables))


def _is_graph_mode() -> bool:
    return not _v1.executing_eagerly_outside_functions()


def _tensor(value: Any) -> Any:
    return value if isinstance(value, tf.IndexedSlices) else tf.convert_to_tensor(value)


def _evaluate(tensor: Any) -> Any:
    if _is_graph_mode() and not tf.inside_function():
        return _v1.keras.backend.get_session().run(tensor)
    return tensor


ADAPTER = _TensorFlow()
