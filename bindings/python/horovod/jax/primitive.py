"""The JAX primitive of all operations. It leaves each rule to the operation that it carries.

The primitive has the effect of an ordered callback, which it becomes when it is compiled. So JAX
neither removes, merges nor reorders it, and refuses it where it could not keep that promise.
"""

from __future__ import annotations

import dataclasses
import functools
from abc import ABC, abstractmethod
from typing import Any, Sequence, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from horovod.jax.callbacks import await_callbacks, call_host
from horovod.numpy.operations import Match

_Self = TypeVar("_Self", bound="Operation")
Shapes = Sequence[Any]  # Each has a shape and a dtype.


@dataclasses.dataclass(frozen=True, eq=False)
class Operation(ABC):
    """An operation on a list of arrays. By default it is linear, and acts on each element alone."""

    match: Match

    # Where `vmap` puts its axis, so that each element of the batch has an operation of its own.
    batch_axis = 0
    # Whether it is a send or a recv, which have no derivative and change with each repetition.
    is_message = False

    def __call__(self, *arrays: Any) -> list[Any]:
        """Run the operation, or add it to the code that is being traced."""
        return list(_primitive.bind(*arrays, operation=self))

    @abstractmethod
    def run(self, arrays: list[Any]) -> list[Any]:
        """Run the operation on NumPy arrays."""

    def compile(self, arrays: Sequence[Any]) -> Any:
        """Return the results of a callback that runs the operation on these traced arrays."""

        def run(*values: Any) -> list[Any]:
            return self.run(list(map(np.asarray, values)))

        return call_host(run, list(self.results(arrays)), *arrays)

    def results(self, arrays: Shapes) -> Shapes:
        """Return the shapes and types of the results."""
        return arrays

    def differentiate(self, arrays: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        """Return the tangents of the results. It gets only the arrays that have tangents."""
        return self.tagged("derivative")(*tangents)

    def transposed(self, arrays: Shapes) -> Operation:
        """Return the operation that maps the cotangents of the results to those of `arrays`."""
        return self

    def batched(self, is_batched: Sequence[bool]) -> Operation:
        """Return the operation for inputs of which these have a batch axis."""
        return self.tagged(f"vmap over {[at for at, each in enumerate(is_batched) if each]}")

    def batch_axes(self, is_batched: Sequence[bool]) -> list[int | None]:
        """Return the batch axis of each result."""
        return [self.batch_axis if each else None for each in is_batched]

    def tagged(self: _Self, tag: str) -> _Self:
        """Return a copy that pairs only with operations that have the same tag."""
        layout = f"{tag} of {self.match.layout or 'an array'}"
        return dataclasses.replace(self, match=self.match._replace(layout=layout))


def is_traced(value: Any) -> bool:
    """Return whether `value` stands for an array inside a transformation."""
    return isinstance(value, jax.core.Tracer)


def is_compiling() -> bool:
    """Return whether the caller is being traced for `jit`, `scan` or the like."""
    return is_traced(_probe.bind())


def run_now(operation: Operation, arrays: Sequence[Any]) -> list[Any]:
    """Run an operation on concrete arrays, after all compiled ones, and return NumPy arrays."""
    await_callbacks()
    return operation.run(list(map(np.asarray, arrays)))


def _evaluate(*arrays: Any, operation: Operation) -> list[Any]:
    # A transformation may pass on a Python number, which NumPy would give 64 bits.
    return list(map(jnp.asarray, run_now(operation, list(map(jnp.asarray, arrays)))))


def _describe(*arrays: Any, operation: Operation) -> tuple[list[Any], Any]:
    shaped: Any = jax.core.ShapedArray
    return [shaped(each.shape, each.dtype) for each in operation.results(arrays)], _effects()


@functools.lru_cache(maxsize=None)
def _effects() -> Any:
    """Return the effects of an ordered callback, for which JAX has no public name."""
    return jax.make_jaxpr(lambda: call_host(lambda: None, None))().effects


def _compile(*arrays: Any, operation: Operation) -> Any:
    return operation.compile(arrays)


def _differentiate(arrays: Any, tangents: Any, operation: Operation) -> tuple[Any, Any]:
    if operation.is_message:
        raise NotImplementedError(
            "No gradient comes back through send; pass jax.lax.stop_gradient(x), or use alltoall"
        )
    results = operation(*arrays)
    # Zeros are sent too, since another rank's tangent of the same array may not be zero.
    inexact = [pair for pair in zip(arrays, tangents) if _is_inexact(pair[0])]
    dense = [ad.instantiate_zeros(tangent) for _, tangent in inexact]
    found = iter(operation.differentiate([array for array, _ in inexact], dense))
    return results, [
        next(found) if _is_inexact(each) else np.zeros(each.shape, jax.dtypes.float0)
        for each in results
    ]


def _transpose(cotangents: Any, *arrays: Any, operation: Operation) -> list[Any]:
    shapes = [each.aval if ad.is_undefined_primal(each) else each for each in arrays]
    results = operation.transposed(shapes).tagged("transpose")(
        *map(ad.instantiate_zeros, cotangents)
    )
    return [each if ad.is_undefined_primal(own) else None for own, each in zip(arrays, results)]


def _batch(arrays: Any, axes: Any, operation: Operation) -> tuple[Any, Any]:
    is_batched = [axis is not None for axis in axes]
    moved = [
        each if axis is None else jnp.moveaxis(each, axis, operation.batch_axis)
        for each, axis in zip(arrays, axes)
    ]
    return operation.batched(is_batched)(*moved), operation.batch_axes(is_batched)


def _split(trace: Any, *arrays: Any, operation: Operation) -> Any:
    # When JAX differentiates a loop, it moves out what has the same inputs in every iteration.
    if operation.is_message:
        raise NotImplementedError(
            "send and recv cannot be inside a compiled loop that is differentiated, since JAX "
            "might run them only once; use a loop of Python, or alltoall"
        )
    return trace.default_process_primitive(_primitive, arrays, {"operation": operation})


def _is_inexact(array: Any) -> bool:
    return bool(jnp.issubdtype(jnp.result_type(array), jnp.inexact))


_primitive: Any = Primitive("horovod")
_primitive.multiple_results = True
_primitive.def_impl(_evaluate)
_primitive.def_effectful_abstract_eval(_describe)
mlir.register_lowering(_primitive, mlir.lower_fun(_compile, multiple_results=True))
ad.primitive_jvps[_primitive] = _differentiate
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
partial_eval.custom_partial_eval_rules[_primitive] = _split

# Having no inputs, this gives a tracer only while a whole function is being recorded.
_probe: Any = Primitive("horovod_probe")
_probe.def_impl(lambda: False)
_probe.def_abstract_eval(lambda: jax.core.ShapedArray((), np.dtype(bool)))
mlir.register_lowering(_probe, mlir.lower_fun(lambda: False, multiple_results=False))
