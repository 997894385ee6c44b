"""The methods of Keras 3's optimizers through which gradients pass."""

from __future__ import annotations

from typing import Any, Sequence

from horovod._keras.backends import backend
from horovod._keras.library import keras
from horovod._keras.optimizer import anatomy
from horovod._keras.optimizer.mixin import Distributed, VariableList
from horovod.common.reduce_ops import Sum


class DistributedKeras3(Distributed):
    """For TensorFlow and PyTorch, where a step assigns to variables."""

    if hasattr(keras.optimizers.Optimizer, "iterations"):  # At first it was a plain attribute.

        @property
        def iterations(self) -> Any:
            """The number of calls, also of those that only accumulate."""
            count, distribution = super().iterations, vars(self).get("_distribution")
            if distribution and distribution.accumulator and distribution.is_delegating:
                # Adam's bias correction must go by the updates. Schedules do not ask here.
                passes = distribution.settings.backward_passes_per_step
                return count if anatomy.scales_loss(self) else count // passes
            return count

    @backend.as_written
    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        """Reduce the gradients, and update the variables."""
        given = trainable_variables
        variables = list(self._trainable_variables if given is None else given)
        if self._distribution.is_delegating or len(grads) == 0:
            super().apply(grads, given)
        elif len(grads) != len(variables):
            raise ValueError(
                f"There are {len(grads)} gradients for {len(variables)} variables; pass the "
                "variables too, or build the optimizer for them"
            )
        else:
            self._check_variables(variables)
            self._apply_for_all_ranks(list(grads), variables)

    def _apply_for_all_ranks(self, gradients: list[Any], variables: list[Any]) -> None:
        self._reduce_and_apply(gradients, variables, super().apply)

    @backend.as_written
    def _compute_gradients(
        self, loss: Any, var_list: Any, grad_loss: Any = None, tape: Any = None
    ) -> list[tuple[Any, Any]]:
        return self._compute_and_reduce(
            lambda: backend.differentiate(loss, var_list, grad_loss, tape, self.scale_loss)
        )

    def _check_variables(self, variables: Sequence[Any]) -> None:
        if self._distribution.accumulator is None and self._distribution.settings.op != Sum:
            return
        if any(getattr(each, "overwrite_with_gradient", False) for each in variables):
            raise ValueError(
                "The gradients of float8 layers carry their scales, which must not be summed; use "
                "op=hvd.Average, and gradient_accumulation_steps for backward_passes_per_step"
            )


class DistributedStateless(DistributedKeras3):
    """For JAX. A step sees only what `variables` lists, so an accumulator's come last there."""

    @property
    def variables(self) -> VariableList:
        """The optimizer's variables."""
        listed = super().variables
        # A LossScaleOptimizer's list ends with that of the optimizer inside it.
        return listed if anatomy.scales_loss(self) else VariableList(listed + self._extra_state())

    def build(self, *args: Any, **kwargs: Any) -> None:
        """Make the slots, and the sums."""
        super().build(*args, **kwargs)
        if self._distribution.accumulator is not None:
            self._distribution.accumulator.build(self._trainable_variables)

    def save_own_variables(self, store: Any) -> None:
        """Save what a plain optimizer would."""
        with self._distribution.delegating():
            super().save_own_variables(store)

    def load_own_variables(self, store: Any) -> None:
        """Load what a plain optimizer would."""
        with self._distribution.delegating():
            super().load_own_variables(store)

    def stateless_apply(
        self,
        optimizer_variables: Sequence[Any],
        grads: Sequence[Any],
        trainable_variables: Sequence[Any],
    ) -> Any:
        """Reduce the gradients, and return the new trainable and optimizer variables."""
        distribution, apply = self._distribution, super().stateless_apply
        variables = self._trainable_variables
        if distribution.is_delegating or not self.built:
            return apply(optimizer_variables, grads, trainable_variables)
        lengths = len(optimizer_variables), len(grads), len(trainable_variables)
        if lengths != (len(self.variables), len(variables), len(variables)):
            raise ValueError(
                f"Expected values for {len(self.variables)} optimizer variables, and gradients and "
                f"values for {len(variables)} trainable ones, but the lists have lengths {lengths}"
            )
        self._check_variables(variables)
        state, weights = _tensors(optimizer_variables), _tensors(trainable_variables)
        own_count = len(state) - len(self._extra_state())
        own = state[:own_count]

        def update(gradients: Sequence[Any]) -> Any:
            with keras.StatelessScope(list(zip(variables, weights))):
                reduced = distribution.reducer.reduce(gradients, variables)
            with distribution.delegating():
                return apply(own, reduced, weights)

        def skip() -> Any:
            counter, pairs = anatomy.step_counter(self), zip(self.variables, own)
            return weights, [value + 1 if each is counter else value for each, value in pairs]

        if distribution.accumulator is None:
            return update(grads)
        (new_weights, new_own), extra = distribution.accumulator.stateless_step(
            state[own_count:], grads, update, skip
        )
        return new_weights, [*new_own, *extra]

    def _apply_for_all_ranks(self, gradients: list[Any], variables: list[Any]) -> None:
        if self._distribution.accumulator is None:
            super()._apply_for_all_ranks(gradients, variables)
            return
        # The pass may be known only as a compiled step runs, and a branch there cannot assign.
        anatomy.build(self, variables)
        self._check_variables_are_known(variables)
        given, known = dict(zip(map(id, variables), gradients)), self._trainable_variables
        ordered = [given.get(id(each)) for each in known]
        weights, state = self.stateless_apply(self.variables, ordered, known)
        for variable, value in zip([*known, *self.variables], [*weights, *state]):
            variable.assign(value)

    def _extra_state(self) -> list[Any]:
        distribution = vars(self).get("_distribution")
        if distribution is None or distribution.accumulator is None or distribution.is_delegating:
            return []
        return [distribution.accumulator.counter, *distribution.accumulator.sums]


def _tensors(values: Sequence[Any]) -> list[Any]:
    return [keras.ops.convert_to_tensor(value) for value in values]
