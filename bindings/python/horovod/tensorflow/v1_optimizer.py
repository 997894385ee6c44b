"""The wrappers of a `tf.compat.v1.train.Optimizer`, which are such optimizers themselves."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

import tensorflow as tf

from horovod.common.reduce_ops import Adasum
from horovod.tensorflow.accumulation import Accumulator
from horovod.tensorflow.compression import Compressor
from horovod.tensorflow.gradients import GradientReducer
from horovod.tensorflow.reductions import grouped_allreduce


class Wrapper(tf.compat.v1.train.Optimizer):  # type: ignore[misc]
    """Reduces the gradients that `optimizer` computes, or else those that it is to apply."""

    def __init__(
        self,
        optimizer: Any,
        name: str,
        use_locking: bool,
        reducer: GradientReducer,
        accumulator: Accumulator | None,
    ) -> None:
        super().__init__(use_locking=use_locking, name=name)
        self._optimizer = optimizer
        optimizer._maybe_initialize_trackable()  # A restore does that only for the wrapper.
        self._reducer = reducer
        self._agg_helper = accumulator

    def register_local_var(self, var: Any) -> None:
        """Keep this rank's own gradient of `var`, divided by the size if that was asked for."""
        self._reducer.add_local(var)

    def compute_gradients(self, *args: Any, **kwargs: Any) -> list[tuple[Any, Any]]:
        """Return pairs of a reduced gradient and its variable."""
        gradients, variables = _unzip(self._optimizer.compute_gradients(*args, **kwargs))
        if self._agg_helper is not None:
            return list(zip(self._agg_helper.add(gradients, variables), variables))
        return list(zip(self._reduce(gradients, variables, is_early=True), variables))

    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[Any, Any]], global_step: Any = None, name: Any = None
    ) -> Any:
        """Apply the gradients, after reducing those that `compute_gradients` has not."""
        gradients, variables = _unzip(grads_and_vars)
        if self._agg_helper is None:
            return self._step(gradients, variables, global_step, name)
        if not self._agg_helper.has_added(gradients, variables):
            gradients = self._agg_helper.add(gradients, variables)
        return self._agg_helper.apply_if_due(
            gradients,
            variables,
            lambda: self._step(gradients, variables, global_step, None),
            global_step,
            name,
        )

    def get_slot(self, *args: Any, **kwargs: Any) -> Any:
        """Return the wrapped optimizer's slot."""
        return self._optimizer.get_slot(*args, **kwargs)

    def get_slot_names(self) -> Any:
        """Return the names of the wrapped optimizer's slots."""
        return self._optimizer.get_slot_names()

    def variables(self) -> Any:
        """Return the wrapped optimizer's variables."""
        return self._optimizer.variables()

    def _reduce(self, gradients: Sequence[Any], variables: Sequence[Any], is_early: bool) -> Any:
        return self._reducer.reduce(gradients, variables, is_early=is_early, is_new=is_early)

    def _step(
        self, gradients: Sequence[Any], variables: Sequence[Any], global_step: Any, name: Any
    ) -> Any:
        pairs = list(zip(self._reduce(gradients, variables, is_early=False), variables))
        return self._optimizer.apply_gradients(pairs, global_step=global_step, name=name)

    # With these, a tf.train.Checkpoint of the wrapper is one of the wrapped optimizer.
    def _trackable_children(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer._trackable_children(*args, **kwargs)

    def _lookup_dependency(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer._lookup_dependency(*args, **kwargs)

    def _create_or_restore_slot_variable(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer._create_or_restore_slot_variable(*args, **kwargs)

    @property
    def _deferred_dependencies(self) -> Any:
        return self._optimizer._deferred_dependencies


class AdasumWrapper(Wrapper):
    """Lets each rank step with its own gradients, and combines the changes of the weights."""

    def __init__(self, *args: Any, compression: Compressor, device: str) -> None:
        super().__init__(*args)
        self._compression = compression
        self._device = device

    def _reduce(self, gradients: Sequence[Any], variables: Sequence[Any], is_early: bool) -> Any:
        return gradients

    def _step(
        self, gradients: Sequence[Any], variables: Sequence[Any], global_step: Any, name: Any
    ) -> Any:
        shared = [
            variable
            for gradient, variable in zip(gradients, variables)
            if gradient is not None and not self._reducer.is_local(variable)
        ]
        # A plain read may share its memory with the variable.
        starts = [tf.raw_ops.DeepCopy(x=each) for each in shared]
        with tf.control_dependencies(starts):
            step = super()._step(gradients, variables, global_step, None)
        with tf.control_dependencies([] if tf.executing_eagerly() else [step]):
            own = [each.read_value() - start for each, start in zip(shared, starts)]
        changes = grouped_allreduce(
            own, device_dense=self._device, compression=self._compression, op=Adasum, name="changes"
        )
        updates = [
            each.assign(start + change) for each, start, change in zip(shared, starts, changes)
        ]
        return tf.group(step, updates, name=name)


def _unzip(pairs: Iterable[tuple[Any, Any]]) -> tuple[list[Any], list[Any]]:
    listed = list(pairs)
    return [gradient for gradient, _ in listed], [variable for _, variable in listed]
