"""What each operation does on the host, and its shapes, derivative and batching.

The derivatives are exact: `grad` gives each rank the gradient of the sum of all ranks' losses with
respect to its own inputs.
"""

from __future__ import annotations

import dataclasses
from typing import Any, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from horovod.common import waiting
from horovod.common.layout import rank
from horovod.common.process_sets import place_in
from horovod.common.reduce_ops import Adasum, Average, Max, Min, Product, Sum
from horovod.common.shares import share_of
from horovod.jax.primitive import Operation, Shapes
from horovod.numpy import operations
from horovod.numpy.operations import Reduction

_NONLINEAR: dict[int, Any] = {Min: jnp.min, Max: jnp.max, Product: jnp.prod}


@dataclasses.dataclass(frozen=True, eq=False)
class Allreduce(Operation):
    """With `Sum` or `Average`, it is its own transpose."""

    reduction: Reduction

    def run(self, arrays: list[Any]) -> list[Any]:
        return list(operations.allreduce(self.match, arrays, self.reduction).run())

    def differentiate(self, arrays: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        op, prescale, postscale = self.reduction
        match = self.tagged("derivative").match
        if op in (Sum, Average):
            return Allreduce(match, self.reduction)(*tangents)
        if op == Adasum:
            raise NotImplementedError("Adasum has no derivative; use jax.lax.stop_gradient")
        _, members = place_in(match.process_set)

        def repeat_locally(*own: Any) -> list[Any]:
            gather = Allgather(match, 1.0, (members,) * len(own))
            stacks = gather(*(jnp.expand_dims(each, 0) for each in own))
            return [postscale * _NONLINEAR[op](prescale * each, axis=0) for each in stacks]

        return list(jax.jvp(repeat_locally, tuple(arrays), tuple(tangents))[1])

    def batched(self, is_batched: Sequence[bool]) -> Operation:
        if self.reduction.op == Adasum:
            raise NotImplementedError("Adasum would mix the elements of a vmap; use jax.lax.map")
        return super().batched(is_batched)


@dataclasses.dataclass(frozen=True, eq=False)
class Broadcast(Operation):
    """Copies the root's arrays to all ranks."""

    root: int

    def run(self, arrays: list[Any]) -> list[Any]:
        return list(operations.broadcast(self.match, arrays, self.root).run())

    def transposed(self, arrays: Shapes) -> Operation:
        return _SumOnRoot(self.match, self.root)


@dataclasses.dataclass(frozen=True, eq=False)
class _SumOnRoot(Operation):
    """Gives the root the sum over all ranks, and the others zeros."""

    root: int

    def run(self, arrays: list[Any]) -> list[Any]:
        sums = operations.allreduce(self.match, arrays, Reduction(Sum)).run()
        return list(sums if rank() == self.root else map(np.zeros_like, sums))

    def transposed(self, arrays: Shapes) -> Operation:
        return Broadcast(self.match, self.root)


@dataclasses.dataclass(frozen=True, eq=False)
class Allgather(Operation):
    """Concatenates the ranks' rows, and multiplies them by `factor`.

    `totals` has the number of rows of each result, of which each rank must pass its share. It is
    None outside transformations, where the ranks may pass any numbers of rows.
    """

    factor: float
    totals: tuple[int, ...] | None

    batch_axis = 1

    def run(self, arrays: list[Any]) -> list[Any]:
        own = self if self.totals is None else self.tagged(f"a gather to {[*self.totals]} rows")
        results = operations.allgather(own.match, arrays).run()
        if self.factor == 1:
            return list(results)
        return [(each * self.factor).astype(each.dtype) for each in results]

    def results(self, arrays: Shapes) -> Shapes:
        return list(map(_with_rows, arrays, self.totals or ()))

    def differentiate(self, arrays: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        # Only the transpose of a reducescatter has unequal shares, and its arrays are all inexact.
        if len(arrays) == len(self.totals or ()):
            return super().differentiate(arrays, tangents)
        totals = tuple(len(each) * place_in(self.match.process_set)[1] for each in arrays)
        return dataclasses.replace(self, totals=totals).differentiate(arrays, tangents)

    def transposed(self, arrays: Shapes) -> Operation:
        return Reducescatter(self.match, Reduction(Sum, postscale=self.factor))


@dataclasses.dataclass(frozen=True, eq=False)
class Reducescatter(Operation):
    """Gives each rank its share of the rows of a sum or an average."""

    reduction: Reduction

    batch_axis = 1

    def run(self, arrays: list[Any]) -> list[Any]:
        return list(operations.reducescatter(self.match, arrays, self.reduction).run())

    def results(self, arrays: Shapes) -> Shapes:
        place = place_in(self.match.process_set)
        return [_with_rows(each, len(share_of(each.shape[0], *place))) for each in arrays]

    def transposed(self, arrays: Shapes) -> Operation:
        op, prescale, postscale = self.reduction
        divisor = place_in(self.match.process_set)[1] if op == Average else 1
        totals = tuple(each.shape[0] for each in arrays)
        return Allgather(self.match, prescale * postscale / divisor, totals)


@dataclasses.dataclass(frozen=True, eq=False)
class Alltoall(Operation):
    """Sends each rank an equal part of the rows. It is its own transpose."""

    batch_axis = 1

    def run(self, arrays: list[Any]) -> list[Any]:
        _, members = place_in(self.match.process_set)
        # One row for each rank, so that arrays of different lengths travel together.
        parts = [each.reshape(members, len(each) // members, *each.shape[1:]) for each in arrays]
        received, _ = operations.alltoall(self.match, parts or [np.empty((members, 0))], None).run()
        return [each.reshape(own.shape) for own, each in zip(arrays, received)]


@dataclasses.dataclass(frozen=True, eq=False)
class Send(Operation):
    """Sends all arrays in one message."""

    peer: int

    is_message = True

    def run(self, arrays: list[Any]) -> list[Any]:
        operations.send(self.match, arrays, self.peer).run()
        return []

    def results(self, arrays: Shapes) -> Shapes:
        return []

    def batch_axes(self, is_batched: Sequence[bool]) -> list[int | None]:
        return []


@dataclasses.dataclass(frozen=True, eq=False)
class Recv(Operation):
    """Receives a message whose arrays have the shapes and types of the inputs."""

    peer: int

    is_message = True

    def run(self, arrays: list[Any]) -> list[Any]:
        targets = [np.empty(each.shape, each.dtype) for each in arrays]
        return list(operations.recv(self.match, targets, self.peer).run())


@dataclasses.dataclass(frozen=True, eq=False)
class Barrier(Operation):
    """Waits for all ranks."""

    def run(self, arrays: list[Any]) -> list[Any]:
        waiting.barrier(self.match.process_set)
        return []


def _with_rows(array: Any, rows: int) -> Any:
    describe: Any = jax.ShapeDtypeStruct
    return describe((rows, *array.shape[1:]), array.dtype)
