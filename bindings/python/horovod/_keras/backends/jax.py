"""Keras 3 on JAX. Arrays are sent through host memory, from a callback if the step is compiled."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import sys
from typing import Any, Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from horovod._keras import host_arrays
from horovod._keras.backends.grouped_reducer import GroupedReducer
from horovod._keras.backends.interface import Backend, Reducer
from horovod._keras.layers import name_of
from horovod._keras.library import keras
from horovod._keras.settings import Settings
from horovod.common.compression import NoneCompressor
from horovod.common.elastic import run_fn
from horovod.common.exceptions import HorovodInternalError, PermanentHorovodInternalError
from horovod.common.gradient_lists import describe_layout_mismatch, layout_of
from horovod.common.life_cycle import is_elastic, rejoin

# XLA passes on only the text of a callback's exception, so the first one is kept here.
_failures: list[HorovodInternalError] = []


class _Cast:
    """Sends floating-point tensors in another type, and leaves the others alone."""

    def __init__(self, dtype: Any) -> None:
        self._dtype = dtype

    def compress(self, tensor: Any) -> tuple[Any, Any]:
        is_float = jnp.issubdtype(tensor.dtype, jnp.floating)
        return tensor.astype(self._dtype) if is_float else tensor, tensor.dtype

    def decompress(self, tensor: Any, ctx: Any) -> Any:
        return tensor.astype(ctx)


class Compression:
    """The built-in compressors: `Compression.none`, `Compression.fp16` and `Compression.bf16`."""

    none = NoneCompressor
    fp16 = _Cast(jnp.float16)
    bf16 = _Cast(jnp.bfloat16)


class _Reducer(GroupedReducer):
    def _exchange(self, gradients: list[Any], variables: list[Any]) -> list[Any]:
        values, rates = ([each.value for each in some] for some in (variables, self._rates()))
        is_traced = any(map(_is_traced, jax.tree_util.tree_leaves([gradients, values])))
        is_used: Sequence[int] = [each is not None for each in gradients]
        if not is_traced:
            _await_callbacks()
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
        if is_traced:
            reduced = self._exchange_traced(tensors, is_used, variables, values, rates)
        else:
            reduced = list(map(jnp.asarray, self._reduce_on_host(tensors))) if tensors else []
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
        layout = np.empty((0, layout_of(self._describe(variables), is_used)), np.float32)
        missing = [f"'{name_of(each)}'" for each, used in zip(variables, is_used) if not used]
        yes = np.bool_(True)

        def exchange(arrays: list[Any]) -> tuple[list[Any], Any]:
            if self._count_members() == 1:
                return arrays, ~yes
            request = np.array([self._check.count_step()], np.float32)
            try:
                *sums, requests, _ = self._reduce_on_host([*arrays, request, layout])
            except PermanentHorovodInternalError as error:
                complaint = describe_layout_mismatch(missing, "pass zeros")
                raise PermanentHorovodInternalError(f"{complaint}. In detail: {error}") from None
            return sums, requests[0] != 0

        def check(values: list[Any], rates: list[Any]) -> Any:
            self._check_replicas(variables, values, rates)
            return yes

        reduced, is_due = _call_host(exchange, (tensors, yes), tensors)
        go_on = jax.lax.cond(is_due, lambda: _call_host(check, yes, values, rates), lambda: yes)
        # Unless the update waits for the check, XLA copies all weights at each step.
        return [jnp.where(go_on, each, 0) for each in reduced]

    def _reduce_on_host(self, arrays: list[Any]) -> list[Any]:
        name, op, process_set = self._settings.name, self._settings.op, self._settings.process_set
        return host_arrays.allreduce(arrays, name, op, self._prescale, self._postscale, process_set)

    # A compiled step is still used after the workers change, so it must read the size at run time.
    def _is_alone(self) -> bool:
        return not is_elastic() and super()._is_alone()

    def _divisor(self) -> Any:
        if not is_elastic():
            return super()._divisor()
        return _call_host(lambda: np.int32(self._count_members()), np.int32(0))


class _Jax(Backend):
    compression = Compression
    is_stateless = True

    def make_reducer(self, settings: Settings, rates: Callable[[], Sequence[Any]]) -> Reducer:
        return _Reducer(settings, rates)

    def allreduce(
        self, value: Any, name: str | None, op: int, pre: float, post: float, compression: Any
    ) -> Any:
        tensor, context = compression.compress(_array(value))
        reduced = _transform(
            lambda array: host_arrays.allreduce([array], name, op, pre, post)[0], tensor
        )
        # Decompress in NumPy, which can restore 64 bits where JAX cannot.
        is_wide = _is_too_wide(value)
        return compression.decompress(np.asarray(reduced) if is_wide else reduced, context)

    def allgather(self, value: Any, name: str | None) -> Any:
        return _result(host_arrays.allgather(_concrete(value, "allgather"), name))

    def broadcast(self, value: Any, root_rank: int, name: str | None) -> Any:
        return _transform(
            lambda array: host_arrays.broadcast(array, root_rank, name), _array(value)
        )

    def reducescatter(self, value: Any, name: str | None, op: int) -> Any:
        return _result(host_arrays.reducescatter(_concrete(value, "reducescatter"), name, op))

    def sum_over_ranks(self, tensor: Any) -> Any:
        return _with_summed_gradient(tensor, super().sum_over_ranks(jax.lax.stop_gradient(tensor)))

    def run_elastically(self, func: Callable[..., Any]) -> Callable[..., Any]:
        return run_fn(func, rejoin, _translating)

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
        return _is_traced(tensor)

    def branch(
        self,
        condition: Any,
        then: Callable[[], Any],
        otherwise: Callable[[], Any],
        state: Sequence[Any],
    ) -> Any:
        if not _is_traced(condition):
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
        _await_callbacks()

    def retrace(self, layers: Sequence[Any]) -> None:
        # Otherwise a new train_function would reuse the old trace of the same method.
        jax.clear_caches()  # type: ignore[no-untyped-call]

    def abandon_step(self, model: Any) -> None:
        # The failed step has consumed its input buffers, and its outputs hold only the error.
        model._jax_state, model._jax_state_synced = None, True
        for variable in (*model.variables, *model.metrics_variables):
            if not _has_value(variable):
                variable.assign(jnp.zeros(variable.shape, variable.dtype))


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _dense(value: Any) -> Any:
    return keras.ops.convert_to_tensor(value, sparse=False)


def _is_too_wide(value: Any) -> bool:
    return host_arrays.has_64_bits(value) and jax.dtypes.canonicalize_dtype(np.int64) != np.int64


def _array(value: Any) -> Any:
    return np.asarray(value) if _is_too_wide(value) else _dense(value)


def _result(array: Any) -> Any:
    return np.array(array) if _is_too_wide(array) else jnp.array(array)


# JAX allows no ordered callback inside a custom_vjp function, so the sum is passed in.
@jax.custom_vjp
def _with_summed_gradient(own: Any, total: Any) -> Any:
    return total


_with_summed_gradient.defvjp(
    lambda own, total: (total, None), lambda _, gradient: (ADAPTER.sum_over_ranks(gradient), None)
)


def _concrete(value: Any, operation: str) -> Any:
    tensor = _array(value)
    if _is_traced(tensor):
        raise NotImplementedError(
            f"The shape of the result of {operation} is known only as it runs, so JAX cannot "
            "compile it; call it outside the compiled function"
        )
    _await_callbacks()
    return tensor


def _transform(function: Callable[[Any], Any], tensor: Any) -> Any:
    if _is_traced(tensor):
        return _call_host(function, tensor, tensor)
    _await_callbacks()
    return _result(function(tensor))


def _call_host(function: Callable[..., Any], results_like: Any, *arguments: Any) -> Any:
    def remember_failure(*values: Any) -> Any:
        try:
            return function(*values)
        except HorovodInternalError as error:
            _failures[:] = _failures[:1] or [error]
            raise

    # A step may still be running when the script ends. Wait for it before the `shutdown` at exit.
    atexit.unregister(_settle)
    atexit.register(_settle)
    describe: Any = jax.ShapeDtypeStruct
    shapes = jax.tree_util.tree_map(lambda each: describe(each.shape, each.dtype), results_like)
    # Ordered, or two ranks could each block in a different collective.
    return io_callback(remember_failure, shapes, *arguments, ordered=True)


def _await_callbacks() -> None:
    """Let the steps that are still running submit their collectives first."""
    jax.effects_barrier()  # type: ignore[no-untyped-call]


def _settle() -> None:
    try:
        _await_callbacks()
    except Exception:
        # Each ordered callback waits for the previous one, and would inherit its error forever.
        sys.modules["jax._src.dispatch"].runtime_tokens.clear()


@contextlib.contextmanager
def _translating() -> Iterator[None]:
    _failures.clear()
    try:
        yield
        _await_callbacks()
    except Exception as error:
        _settle()
        if _failures and error is not _failures[0]:
            raise _failures[0] from error
        raise


def _has_value(variable: Any) -> bool:
    try:
        variable._value.block_until_ready()
    except Exception:
        return False
    return True


ADAPTER: Backend = _Jax()
