"""Sums the gradients of several backward passes on this rank, for `backward_passes_per_step`."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numpy as np

from horovod._keras.backends import backend
from horovod._keras.backends.interface import Reducer
from horovod._keras.optimizer import internals
from horovod._keras.settings import Settings

Apply = Callable[[Sequence[Any], Sequence[Any]], Any]  # Takes reduced gradients and variables.


class Accumulator:
    """Holds the sums. They are not saved in checkpoints.

    Attributes:
        counter: A variable with the number of passes since the last update.
    """

    def __init__(self, settings: Settings, reducer: Reducer) -> None:
        self.passes = settings.backward_passes_per_step
        self._is_averaged = settings.average_aggregated_gradients
        self._densifies = settings.sparse_as_dense
        self._reducer = reducer
        # TensorFlow keeps no int32 variable on a GPU, and JAX has no int64.
        self.counter = backend.new_variable(
            (), "int32" if backend.is_stateless else "int64", "passes"
        )
        self._owners: dict[int, Any] = {}  # The model's variables, by their key.
        self._sums: dict[int, Any] = {}
        # The number of gradients in each sum: one vector, with its keys, for each call of `build`.
        self._counts: list[tuple[Any, list[int]]] = []

    @property
    def sums(self) -> list[Any]:
        """The variables that hold the sums and their counts."""
        return self.sums_without(())

    def sums_without(self, variables: Sequence[Any]) -> list[Any]:
        """Return `sums`, except for those of these variables."""
        keys = set(map(backend.key_of, variables))
        kept = (total for key, total in self._sums.items() if key not in keys)
        return [*kept, *self._vectors]

    def build(self, variables: Sequence[Any]) -> None:
        """Create the sums that these variables lack."""
        new = {backend.key_of(each): each for each in variables}
        keys = [key for key in new if key not in self._owners]
        for key in keys:
            name, self._owners[key] = f"gradient_sum_{len(self._sums)}", new[key]
            self._sums[key] = backend.new_variable(new[key].shape, new[key].dtype, name)
        if keys:
            name = f"gradient_counts_{len(self._counts)}"
            self._counts.append((backend.new_variable((len(keys),), "float32", name), keys))

    def step(
        self, optimizer: Any, gradients: Sequence[Any], variables: Sequence[Any], apply: Apply
    ) -> Any:
        """Add the gradients. In the last pass reduce and apply the sums, and otherwise count."""
        self.build(variables)
        given, additions = set(), [self.counter.assign_add(1)]
        for gradient, key in zip(gradients, map(backend.key_of, variables)):
            if gradient is not None:
                given.add(key)
                dense = backend.densify(gradient, self._densifies)
                additions.append(self._sums[key].assign_add(dense))
        for vector, keys in self._counts:
            additions.append(vector.assign_add(np.array([key in given for key in keys], "float32")))
        state = [*self._owners.values(), *internals.state_of(optimizer), self.counter, *self.sums]
        state = list({id(each): each for each in state}.values())

        def finish() -> list[Any]:
            idle = [key for key in self._owners if key not in given]
            if backend.is_traced(is_last):
                update = self._update_traced(optimizer, idle, apply, state)
            else:
                update = self._update(idle, apply)
            with backend.after(update):
                return [backend.clear(each) for each in (self.counter, *self.sums)]

        def count() -> list[Any]:
            return [internals.step_counter(optimizer).assign_add(1)]

        with backend.after(*additions):
            is_last = backend.snapshot(self.counter) >= self.passes
            return backend.branch(is_last, finish, count, state)

    def _update(self, idle: Sequence[int], apply: Apply) -> Any:
        """Apply the sums. An `idle` one, which this pass did not add to, may hold no gradient."""
        counts = self._by_key(backend.read(self._vectors), idle) if idle else {}
        totals = [self._total(key) if counts.get(key, 1) else None for key in self._owners]
        owners = list(self._owners.values())
        return apply(self._reducer.reduce(totals, owners), owners)

    def _update_traced(
        self, optimizer: Any, idle: Sequence[int], apply: Apply, state: Sequence[Any]
    ) -> Any:
        """Like `_update`, in a traced step, which learns only at run time which sums are used."""
        owners, vectors = list(self._owners.values()), self._vectors
        own = [*map(self._total, self._owners), *map(backend.snapshot, vectors)]
        reduced = self._reducer.reduce(own, [*owners, *vectors])
        totals = reduced[: len(owners)]
        if not idle:
            return apply(totals, owners)
        counts = self._by_key(reduced[len(owners) :], idle)

        def leave_out() -> list[Any]:
            pairs = zip(self._owners, totals)
            return [apply([None if key in counts else total for key, total in pairs], owners)]

        def undo_for_unused() -> list[Any]:
            averages = list(map(id, internals.moving_averages_of(optimizer)))
            saved = [
                (each, backend.snapshot(each), counts[key] > 0)
                for key in idle
                for each in (self._owners[key], *internals.slots_of(optimizer, [self._owners[key]]))
                if id(each) not in averages
            ]
            with backend.after(*(value for _, value, _ in saved)):
                update = apply(totals, owners)
            with backend.after(update):
                return [
                    each.assign(backend.select(is_used, backend.snapshot(each), value))
                    for each, value, is_used in saved
                ]

        otherwise = leave_out if len(idle) < len(owners) else list
        return backend.branch(sum(counts.values()) > 0, undo_for_unused, otherwise, state)

    @property
    def _vectors(self) -> list[Any]:
        return [vector for vector, _ in self._counts]

    def _by_key(self, vectors: Sequence[Any], wanted: Sequence[int]) -> dict[int, Any]:
        return {
            key: vector[index]
            for vector, (_, keys) in zip(vectors, self._counts)
            for index, key in enumerate(keys)
            if key in wanted
        }

    def _total(self, key: int) -> Any:
        total = backend.snapshot(self._sums[key])
        return total / self.passes if self._is_averaged else total
