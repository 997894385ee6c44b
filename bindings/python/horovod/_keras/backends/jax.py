"""Keras 3 on JAX. Arrays are sent through host memory, from a callback if the step is compiled."""

from __future__ import annotations

import itertools
import sys
from typing import Any, Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from horovod._keras.backends.grouped_reducer import GroupedReducer
from horovod._keras.backends.interface import Backend, Reducer, has_64_bits
from horovod._keras.layers import name_of
from horovod._keras.library import keras
from horovod._keras.settings import Settings
from horovod.common.elastic import run_fn
from horovod.common.gradient_lists import describe_layout_mismatch, layout_of
from horovod.common.life_cycle import is_elastic, rejoin
from horovod.jax import collectives
from horovod.jax.callbacks import await_callbacks, call_host, original_errors
from horovod.jax.gradients import reduce_gradients
from horovod.jax.operations import Allreduce
from horovod.jax.primitive import is_traced
from horovod.numpy.compression import Compression
from horovod.numpy.operations import Match, Reduction


class _Reducer(GroupedReducer):
    def _exchange(self, gradients: list[Any], variables: list[Any]) -> list[Any]:
        values, rates = ([each.value for each in some] for some in (variables, self._rates()))
        is_compiled = any(map(is_traced, jax.tree_util.tree_leaves([gradients, values])))
        is_used: Sequence[int] = [each is not None for each in gradients]
        if not is_compiled:
            await_callbacks()
            if self._count_members() == 1:
                return gradients
            is_used, is_check_due = self._agree(self._describe(variables), is_used)
            if is_check_due:
                self._check_replicas(variables, values, rates)
        compression = self._settings.compression
        pairs = [
            compression.compress(jnp.zeros_like(value) if gradient is None else _dense(gradient))
            for gradient, value, used in zip(gradients, values, is_used)
            if used
        ]
        tensors = [tensor for tensor, _ in pairs]
        if is_compiled:
            reduced = self._exchange_traced(tensors, is_used, variables, values, rates)
        else:
            reduced = Allreduce(*self._how())(*tensors) if tensors else []
        results = map(compression.decompress, reduced, (context for _, context in pairs))
        return [next(results) if used else None for used in is_used]

    def _exchange_traced(
        self,
        tensors: list[Any],
        is_used: Sequence[int],
        variables: list[Any],
        values: list[Any],
        rates: list[Any],
    ) -> list[Any]:
        """Send the header with the gradients, as a TensorFlow graph does."""
        match, reduction = self._how()
        missing = [f"'{name_of(each)}'" for each, used in zip(variables, is_used) if not used]
        match = match._replace(
            layout=f"gradients {layout_of(self._describe(variables), is_used)}",
            explanation=describe_layout_mismatch(missing, "pass zeros"),
        )

        def compare(arrays: list[Any]) -> None:
            self._check_replicas(variables, arrays[: len(values)], arrays[len(values) :])

        return reduce_gradients(match, reduction, tensors, self._check, compare, [*values, *rates])

    def _how(self) -> tuple[Match, Reduction]:
        match = Match("keras", self._settings.name, self._settings.process_set)
        return match, Reduction(self._settings.op, self._prescale, self._postscale)

    # A compiled step is still used after the workers change, so it must read the size at run time.
    def _is_alone(self) -> bool:
        return not is_elastic() and super()._is_alone()

    def _divisor(self) -> Any:
        if not is_elastic():
            return super()._divisor()
        return call_host(lambda: np.int32(self._count_members()), np.int32(0))


class _Jax(Backend):
    compression = Compression
    is_stateless = True

    def make_reducer(self, settings: Settings, rates: Callable[[], Sequence[Any]]) -> Reducer:
        return _Reducer(settings, rates)

    def allreduce(
        self, value: Any, name: str | None, op: int, pre: float, post: float, compression: Any
    ) -> Any:
        return collectives.allreduce(_array(value), None, name, compression, op, pre, post)

    def allgather(self, value: Any, name: str | None) -> Any:
        return collectives.allgather(_array(value), name)

    def broadcast(self, value: Any, root_rank: int, name: str | None) -> Any:
        return collectives.broadcast(_array(value), root_rank, name)

    def reducescatter(self, value: Any, name: str | None, op: int) -> Any:
        return collectives.reducescatter(_array(value), name, op=op)

    def run_elastically(self, func: Callable[..., Any]) -> Callable[..., Any]:
        return run_fn(func, rejoin, original_errors)

    def skip_step(self, model: Any, arguments: Sequence[Any], logs: Any) -> Any:
        state, batches = arguments
        # Newer versions of Keras stack the batches of one execution.
        is_stacked = hasattr(sys.modules["keras.src.backend.jax.trainer"], "_unroll_steps")
        next(batches)
        if not is_stacked:
            list(itertools.islice(batches, model.steps_per_execution - 1))
        return logs, state

    def read(self, variables: Sequence[Any]) -> list[Any]:
        # A view would keep the next step from reusing the memory.
        return [np.array(variable.value) for variable in variables]

    def is_traced(self, tensor: Any) -> bool:
        return is_traced(tensor)

    def branch(
        self,
        condition: Any,
        then: Callable[[], Any],
        otherwise: Callable[[], Any],
        state: Sequence[Any],
    ) -> Any:
        if not is_traced(condition):
            return super().branch(condition, then, otherwise, state)

        # A traced branch can change only what it returns.
        def run(function: Callable[[], Any]) -> list[Any]:
            with keras.StatelessScope([(each, each.value) for each in state]):
                function()
                return [each.value for each in state]

        for variable, value in zip(
            state, jax.lax.cond(condition, lambda: run(then), lambda: run(otherwise))
        ):
            variable.assign(value)
        return None

    def fetch_variables(self, model: Any) -> None:
        (getattr(model, "state_sync", None) or model.jax_state_sync)()

    def finish_steps(self) -> None:
        await_callbacks()

    def retrace(self, layers: Sequence[Any]) -> None:
        # Otherwise a new train_function would reuse the old trace of the same method.
        jax.clear_caches()  # type: ignore[no-untyped-call]

    def abandon_step(self, model: Any) -> None:
        # The failed step has consumed its input buffers, and its outputs hold only the error.
        model._jax_state, model._jax_state_synced = None, True
        for variable in (*model.variables, *model.metrics_variables):
            if not _has_value(variable):
                variable.assign(jnp.zeros(variable.shape, variable.dtype))


def _dense(value: Any) -> Any:
    return keras.ops.convert_to_tensor(value, sparse=False)


def _array(value: Any) -> Any:
    return np.asarray(value) if has_64_bits(value) else _dense(value)


def _has_value(variable: Any) -> bool:
    try:
        variable._value.block_until_ready()
    except Exception:
        return False
    return True


ADAPTER: Backend = _Jax()
