"""Sums the gradients of several runs of a `tf.compat.v1` graph, for `backward_passes_per_step`."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import tensorflow as tf

from horovod.tensorflow import provenance
from horovod.tensorflow.branches import branch
from horovod.tensorflow.gradients import GradientReducer


class Accumulator:
    """Its variables are in the collection LOCAL_VARIABLES.

    Args:
        passes: How many runs make a step.
        reducer: What the sums go through then, if anything.
        is_averaging: Divide them by `passes`.
        sparse_as_dense: Accept `IndexedSlices`.
    """

    def __init__(
        self,
        passes: int,
        reducer: GradientReducer | None,
        is_averaging: bool,
        sparse_as_dense: bool,
    ) -> None:
        self._passes = passes
        self._reducer = reducer
        self._is_averaging = is_averaging
        self._sparse_as_dense = sparse_as_dense
        # One optimizer may train several sets of variables by turns, so each counts for itself.
        self._stores: dict[frozenset[int], tuple[Any, dict[int, Any]]] = {}
        self._counters: dict[int, Any] = {}  # By the variable's id: the passes since its last step.

    def has_added(self, gradients: Sequence[Any], variables: Sequence[Any]) -> bool:
        """Return whether these gradients stem from results of `add`."""
        inspector = provenance.Inspector()
        return any(id(each) in self._counters for each in variables) and not any(
            inspector.is_plain(each) for each in gradients if each is not None
        )

    def add(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """Return this rank's sums so far, or at a step's last pass the reduced ones."""
        present = [index for index, gradient in enumerate(gradients) if gradient is not None]
        owners = [variables[index] for index in present]
        if not owners:
            raise ValueError("None of the variables has a gradient")
        counter, sums = self._store_for(owners)
        totals = [total + self._dense(gradients[index]) for total, index in zip(sums, present)]

        def finish() -> list[Any]:
            result = [each / self._passes for each in totals] if self._is_averaging else totals
            if self._reducer is not None:
                result = self._reducer.reduce(result, owners, is_early=True)
            return after([each.assign(tf.zeros_like(each)) for each in [*sums, counter]], result)

        def go_on() -> list[Any]:
            updates = [each.assign(total) for each, total in zip(sums, totals)]
            return after([*updates, counter.assign_add(1)], totals)

        def after(updates: list[Any], results: list[Any]) -> list[Any]:
            with tf.control_dependencies(updates):
                return list(map(tf.identity, results))

        with tf.control_dependencies(totals):
            is_last = counter.read_value() + 1 >= self._passes
        chosen = dict(zip(present, branch(is_last, finish, go_on)))
        for gradient, owner in zip(chosen.values(), owners):
            provenance.mark(gradient, self._reducer is None or self._reducer.is_local(owner))
        return [chosen.get(index) for index in range(len(gradients))]

    def apply_if_due(
        self,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        apply: Callable[[], Any],
        global_step: Any,
        name: str | None,
    ) -> tf.Operation:
        """Return the op that applies the gradients after a step's last pass, and else counts."""
        present = [each for each in gradients if each is not None]
        counter = next(self._counters[id(each)] for each in variables if id(each) in self._counters)
        with tf.control_dependencies(tf.nest.flatten(present, expand_composites=True)):
            is_due = tf.equal(counter.read_value(), 0)

        def count() -> tf.Operation:
            return tf.group([] if global_step is None else global_step.assign_add(1))

        return tf.group(branch(is_due, lambda: tf.group(apply()), count), name=name)

    def _dense(self, gradient: Any) -> tf.Tensor:
        if isinstance(gradient, tf.IndexedSlices) and not self._sparse_as_dense:
            raise ValueError(
                "IndexedSlices cannot be summed over backward_passes_per_step; "
                "pass sparse_as_dense=True"
            )
        return tf.convert_to_tensor(gradient)

    def _store_for(self, variables: Sequence[Any]) -> tuple[Any, list[Any]]:
        key = frozenset(map(id, variables))
        if key not in self._stores:
            made = {
                id(each): _local_variable("horovod_gradient_sum", each.shape, each.dtype.base_dtype)
                for each in variables
            }
            self._stores[key] = _local_variable("horovod_passes", (), tf.int64), made
        counter, sums = self._stores[key]
        self._counters.update(dict.fromkeys(key, counter))
        return counter, [sums[id(each)] for each in variables]


def _local_variable(name: str, shape: Any, dtype: tf.DType) -> Any:
    with tf.init_scope():
        return tf.compat.v1.Variable(
            tf.zeros(shape, dtype),
            trainable=False,
            collections=[tf.compat.v1.GraphKeys.LOCAL_VARIABLES],
            name=name,
            use_resource=True,
        )
