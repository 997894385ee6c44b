"""The base of the gradient reducers for PyTorch and JAX, which send all gradients together."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from typing import Any, Callable, Sequence

from horovod._keras.layers import are_same, name_of
from horovod._keras.library import keras
from horovod._keras.settings import Settings
from horovod.common.array_replicas import ReplicaCheck
from horovod.common.gradient_lists import agree_on_gradients, describe_parameters
from horovod.common.process_sets import place_in


class GroupedReducer(ABC):
    """A `Reducer` that uses a single operation, so the option `groups` has no effect."""

    def __init__(self, settings: Settings, rates: Callable[[], Sequence[Any]]) -> None:
        self._settings = settings
        self._rates = rates
        self._prescale = 1 / settings.gradient_predivide_factor
        self._postscale = settings.gradient_predivide_factor
        self._local: dict[int, Any] = {}
        self._check = ReplicaCheck(settings.process_set)
        self._described: tuple[list[Any], dict[str, str]] = [], {}

    def add_local(self, variable: Any) -> None:
        """Never reduce the gradient of this variable."""
        self._local[id(variable)] = variable

    def reduce(
        self, gradients: Sequence[Any], variables: Sequence[Any], *, is_early: bool = False
    ) -> list[Any]:
        """Return the reduced gradients."""
        results = list(gradients)
        if variables and not self._local:
            return results if self._is_alone() else self._exchange(results, list(variables))
        shared = [at for at, each in enumerate(variables) if id(each) not in self._local]
        if shared and not self._is_alone():
            reduced = self._exchange(
                [results[at] for at in shared], [variables[at] for at in shared]
            )
            for at, gradient in zip(shared, reduced):
                results[at] = gradient
        if self._settings.scale_local_gradients and len(shared) < len(results):
            count = self._divisor()
            for at, variable in enumerate(variables):
                if id(variable) in self._local and results[at] is not None:
                    results[at] = results[at] / keras.ops.cast(count, variable.dtype)
        return results

    @abstractmethod
    def _exchange(self, gradients: list[Any], variables: list[Any]) -> list[Any]: ...

    def _is_alone(self) -> bool:
        return self._count_members() == 1

    def _divisor(self) -> Any:
        return self._count_members()

    def _count_members(self) -> int:
        """Return the set's size, or 1 outside the set, where a rank trains alone."""
        _, count = place_in(self._settings.process_set)
        return count if self._settings.process_set.included() else 1

    def _describe(self, variables: list[Any]) -> dict[str, str]:
        known, parameters = self._described
        if not are_same(known, variables):
            kinds = [f"{each.dtype} {tuple(each.shape)}" for each in variables]
            parameters = describe_parameters(kinds)
            self._described = variables, parameters
        return parameters

    def _agree(self, parameters: dict[str, str], codes: Sequence[int]) -> tuple[list[int], bool]:
        """Exchange the header. Return the maximum of each code, and whether to check replicas."""
        wants_check = self._check.count_step()
        place = self._settings.process_set, str(self._settings.name)
        return agree_on_gradients(*place, parameters, codes, wants_check)

    def _check_replicas(self, variables: list[Any], values: list[Any], rates: list[Any]) -> None:
        pairs = (pair for pair in zip(variables, values) if pair[0].trainable)
        read = keras.ops.convert_to_numpy
        weights = [(name_of(each), functools.partial(read, value)) for each, value in pairs]
        self._check.run(str(self._settings.name), weights, map(float, rates))
