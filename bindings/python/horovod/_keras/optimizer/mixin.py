"""What a distributed optimizer does in every generation of Keras."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, Iterable, Sequence

from horovod._keras.backends import backend
from horovod._keras.layers import read_variables
from horovod._keras.optimizer import anatomy
from horovod._keras.optimizer.accumulator import Accumulator
from horovod._keras.optimizer.distribution import Distribution

if TYPE_CHECKING:
    _Optimizer = Any
else:
    _Optimizer = object


class VariableList(list):  # type: ignore[type-arg]
    """Serves both `optimizer.variables` and `optimizer.variables()`."""

    def __call__(self) -> VariableList:
        """Return the list itself."""
        return self


class Distributed(_Optimizer):  # type: ignore[misc]
    """Precedes the optimizer's own class among the bases of a distributed one."""

    _distribution: Distribution
    _plain_class: type

    def register_local_var(self, var: Any) -> None:
        """Never reduce the gradient of this variable. Call it before the first step."""
        for variable in read_variables([var]):
            self._distribution.local_variables.append(variable)
            self._distribution.reducer.add_local(variable)

    @property
    def variables(self) -> VariableList:
        """The optimizer's variables."""
        listed = super().variables
        return VariableList(listed() if callable(listed) else listed)

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        """End `fit`."""
        self._distribution.reducer.report_drift()
        if not anatomy.is_legacy(self):
            super().finalize_variable_values(var_list)

    @property
    def _agg_helper(self) -> Accumulator | None:
        return self._distribution.accumulator

    @backend.as_written
    def _allreduce(self, grads: Sequence[Any], vars: Sequence[Any]) -> list[Any]:
        return self._distribution.reducer.reduce(list(grads), list(vars), is_early=True)

    def _compute_and_reduce(
        self, compute: Callable[[], Iterable[tuple[Any, Any]]]
    ) -> list[tuple[Any, Any]]:
        """Give a caller that clips or inspects gradients those of all ranks."""
        with self._distribution.reducing_late():
            pairs = list(compute())
        if not self._distribution.reduces_early:
            return pairs
        variables = [variable for _, variable in pairs]
        return list(zip(self._allreduce([each for each, _ in pairs], variables), variables))

    def _reduce_and_apply(
        self,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        apply: Callable[[list[Any], list[Any]], Any],
    ) -> Any:
        distribution = self._distribution

        def update(gradients: Sequence[Any], variables: Sequence[Any]) -> Any:
            reduced = distribution.reducer.reduce(gradients, variables)
            with distribution.delegating():
                return apply(reduced, list(variables))

        if distribution.accumulator is None:
            return update(gradients, variables)
        anatomy.build(self, variables)
        counter = anatomy.step_counter(self)
        return distribution.accumulator.step(
            gradients, variables, update, lambda: counter.assign_add(1)
        )


def plain_class_of(optimizer: Any) -> Any:
    """Return the class that an optimizer has apart from being distributed."""
    return optimizer._plain_class if isinstance(optimizer, Distributed) else type(optimizer)


def distribution_of(optimizer: Any) -> Distribution | None:
    """Return None unless the optimizer is distributed."""
    return optimizer._distribution if isinstance(optimizer, Distributed) else None
