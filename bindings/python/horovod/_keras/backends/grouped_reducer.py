"""What the reducers of PyTorch and JAX share. They send all gradients as one operation."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Callable, Sequence

import numpy as np

from horovod._keras import drift
from horovod._keras.library import keras
from horovod._keras.settings import Settings
from horovod.common.process_sets import place_in


class GroupedReducer(ABC):
    """A `Reducer`. Since everything travels together, `groups` has nothing left to decide."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._prescale = 1 / settings.gradient_predivide_factor
        self._postscale = settings.gradient_predivide_factor
        self._local: dict[int, Any] = {}
        self._steps = 0

    def add_local(self, variable: Any) -> None:
        """Never reduce the gradient of this variable."""
        self._local[id(variable)] = variable

    def reduce(
        self, gradients: Sequence[Any], variables: Sequence[Any], *, is_early: bool = False
    ) -> list[Any]:
        """Return the reduced gradients."""
        results = list(gradients)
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

    def report_drift(self) -> None:
        """Do nothing, since the step itself warns."""
        return

    @abstractmethod
    def _exchange(self, gradients: list[Any], variables: list[Any]) -> list[Any]: ...

    def _is_alone(self) -> bool:
        return self._count_members() == 1

    def _divisor(self) -> Any:
        return self._count_members()

    def _count_members(self) -> int:
        """Return 1 outside the process set, where a rank trains alone."""
        _, count = place_in(self._settings.process_set)
        return count if self._settings.process_set.included() else 1

    def _make_probe(self, variables: Sequence[Any], fingerprint: Callable[[], Any]) -> Any:
        """Count a step, and return what travels with its gradients for the sake of `drift`."""
        self._steps += 1
        probe = np.zeros(1 + len(drift.choose(variables)), np.float32)
        if self._steps == drift.CHECKED_STEP and drift.is_wanted(self._settings.process_set):
            probe[0], probe[1:] = 1, keras.ops.convert_to_numpy(fingerprint())
        return probe


def judge(probe: Any, reduced: Any) -> None:
    """Warn if the probe has found other weights."""
    if probe[0] and drift.differ(probe, keras.ops.convert_to_numpy(reduced)).any():
        drift.warn()


def fingerprint_of(variables: Sequence[Any]) -> Any:
    """Return a number for each variable that `drift` chooses."""
    ops, count = keras.ops, drift.ELEMENTS_PER_VARIABLE
    starts = (ops.ravel(each.value)[:count] for each in drift.choose(variables))
    return ops.stack([ops.sum(ops.abs(ops.cast(start, "float32"))) for start in starts])
