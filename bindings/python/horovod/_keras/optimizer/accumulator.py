"""Sums the gradients of several backward passes on this rank."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from horovod._keras.backends import backend
from horovod._keras.library import keras
from horovod._keras.settings import Settings


class Accumulator:
    """Holds the sums, which are in no checkpoint.

    Attributes:
        counter: A variable with the number of passes since the last update.
    """

    def __init__(self, settings: Settings) -> None:
        self._passes = settings.backward_passes_per_step
        self._is_averaged = settings.average_aggregated_gradients
        self._densifies = settings.sparse_as_dense
        # TensorFlow keeps no int32 variable on a GPU, and JAX has no int64.
        self.counter = backend.new_variable(
            (), "int32" if backend.is_stateless else "int64", "passes"
        )
        self._sums: dict[int, Any] = {}
        self._owners: dict[int, Any] = {}
        self._used: set[int] = set()

    @property
    def sums(self) -> list[Any]:
        """The variables that hold the sums."""
        return list(self._sums.values())

    def build(self, variables: Sequence[Any]) -> None:
        """Make the sums that these variables lack."""
        for variable in variables:
            key = backend.key_of(variable)
            if key not in self._sums:
                name = f"gradient_sum_{len(self._sums)}"
                self._sums[key] = backend.new_variable(variable.shape, variable.dtype, name)
                self._owners[key] = variable

    def step(
        self,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        update: Callable[[list[Any], list[Any]], Any],
        skip: Callable[[], Any],
    ) -> Any:
        """Add the gradients. Call `update(totals, variables)` on the last pass, and else `skip`."""
        self.build(variables)
        additions = [self.counter.assign_add(1)]
        for gradient, key in zip(gradients, map(backend.key_of, variables)):
            if gradient is not None:
                self._used.add(key)
                dense = backend.densify(gradient, self._densifies)
                additions.append(self._sums[key].assign_add(dense))

        def finish() -> list[Any]:
            # An earlier pass may have been for other variables.
            keys = [*dict.fromkeys([*map(backend.key_of, variables), *filter(is_used, self._sums)])]
            totals = [
                self._scale(backend.snapshot(self._sums[key])) if is_used(key) else None
                for key in keys
            ]
            with backend.after(update(totals, [self._owners[key] for key in keys])):
                sums = (self._sums[key] for key in filter(is_used, keys))
                return [backend.clear(each) for each in (self.counter, *sums)]

        is_used = self._used.__contains__
        with backend.after(*additions):
            is_last = backend.snapshot(self.counter) >= self._passes
            return backend.branch(is_last, finish, lambda: [skip()])

    def stateless_step(
        self,
        state: Sequence[Any],
        gradients: Sequence[Any],
        update: Callable[[list[Any]], Any],
        skip: Callable[[], Any],
    ) -> tuple[Any, list[Any]]:
        """Like `step`, from the values of the counter and the sums. Return the next ones too."""
        count, *sums = state
        sums = [total if each is None else total + each for total, each in zip(sums, gradients)]

        def finish() -> tuple[Any, list[Any]]:
            pairs = zip(sums, gradients)
            totals = [None if each is None else self._scale(total) for total, each in pairs]
            return update(totals), [keras.ops.zeros_like(each) for each in state]

        result: tuple[Any, list[Any]] = backend.branch(
            count + 1 >= self._passes, finish, lambda: (skip(), [count + 1, *sums])
        )
        return result

    def _scale(self, total: Any) -> Any:
        return total / self._passes if self._is_averaged else total
