"""The reduction of a step's gradients and the replica check, for optax and for Keras."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from horovod import _native
from horovod.common.array_replicas import ReplicaCheck
from horovod.common.process_sets import place_in
from horovod.jax.operations import Allreduce
from horovod.jax.primitive import Operation, Shapes, is_traced
from horovod.numpy.operations import Match, Reduction


def reduce_gradients(
    match: Match,
    reduction: Reduction,
    gradients: Sequence[Any],
    check: ReplicaCheck,
    compare: Callable[[list[Any]], None],
    watched: Sequence[Any],
) -> list[Any]:
    """Return the reduced gradients. A rank that is alone or outside the set keeps its own.

    Args:
        match: Pairs the step with those of the other ranks.
        reduction: How to combine the gradients.
        gradients: This rank's gradients.
        check: Counts the steps. Its request for a comparison is sent with the gradients.
        compare: Called on the host with the values of `watched`, if any rank has asked for it.
        watched: The arrays that should be equal on all ranks.
    """
    *reduced, requests = _Step(match, reduction, check)(*gradients, np.float32(0))
    is_due = requests != 0
    if not is_traced(is_due) and not is_due:
        return reduced
    (go_on,) = _Comparison(match, compare)(is_due, *jax.lax.stop_gradient(watched))
    # Unless the update waits for the check, XLA copies all weights at each step.
    return [jnp.where(go_on, each, 0) for each in reduced]


@dataclasses.dataclass(frozen=True, eq=False)
class _Step(Allreduce):
    """An allreduce whose last array is replaced by the request for a replica check."""

    check: ReplicaCheck

    def run(self, arrays: list[Any]) -> list[Any]:
        # A compiled step may outlast a change of workers, so this is decided as it runs.
        if place_in(self.match.process_set)[1] == 1 or not self.match.process_set.included():
            return arrays
        _native.report_step(self.check)
        return super().run([*arrays[:-1], np.array(self.check.count_step(), np.float32)])


@dataclasses.dataclass(frozen=True, eq=False)
class _Comparison(Operation):
    """If the first array is true, passes the others to a function. It returns True."""

    compare: Callable[[list[Any]], None]

    def run(self, arrays: list[Any]) -> list[Any]:
        if arrays[0]:
            self.compare(arrays[1:])
        return [np.True_]

    def compile(self, arrays: Sequence[Any]) -> Any:
        # The branch keeps the weights on their device. It is added this late because `vmap` refuses
        # every branch with a callback.
        call = super().compile
        return jax.lax.cond(arrays[0], lambda: call(arrays), lambda: [np.True_])

    def results(self, arrays: Shapes) -> Shapes:
        return [np.True_]

    def batch_axes(self, is_batched: Sequence[bool]) -> list[int | None]:
        return [None]
