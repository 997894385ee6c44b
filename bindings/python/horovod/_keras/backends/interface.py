"""The interface of a backend adapter. The defaults suit PyTorch and JAX under Keras 3."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from typing import Any, Callable, ContextManager, Protocol, Sequence, TypeVar

import numpy as np

from horovod._keras.library import keras
from horovod._keras.settings import Settings
from horovod.common.process_sets import ProcessSet
from horovod.common.reduce_ops import Sum

Function = TypeVar("Function", bound=Callable[..., Any])


class Reducer(Protocol):
    """Combines the ranks' gradients."""

    def add_local(self, variable: Any) -> None:
        """Never reduce the gradient of this variable."""

    def reduce(
        self, gradients: Sequence[Any], variables: Sequence[Any], *, is_early: bool = False
    ) -> list[Any]:
        """Return the reduced gradients. With `is_early`, the results may be passed in again."""


class Backend(ABC):
    """Adapts one of the frameworks that Keras runs on."""

    compression: Any
    # Whether a training step is a pure function, which sees only the variables that Keras lists.
    is_stateless = False

    @abstractmethod
    def make_reducer(self, settings: Settings, rates: Callable[[], Sequence[Any]]) -> Reducer:
        """Return the reducer of one optimizer. `rates` returns its learning rate variables."""

    @abstractmethod
    def allreduce(
        self, value: Any, name: str | None, op: int, pre: float, post: float, compression: Any
    ) -> Any:
        """Implement the public `allreduce`."""

    @abstractmethod
    def allgather(self, value: Any, name: str | None) -> Any:
        """Implement the public `allgather`."""

    @abstractmethod
    def broadcast(self, value: Any, root_rank: int, name: str | None) -> Any:
        """Implement the public `broadcast`."""

    @abstractmethod
    def reducescatter(self, value: Any, name: str | None, op: int) -> Any:
        """Implement the public `reducescatter`."""

    @abstractmethod
    def run_elastically(self, func: Callable[..., Any]) -> Callable[..., Any]:
        """Implement `elastic.run`."""

    @abstractmethod
    def skip_step(self, model: Any, arguments: Sequence[Any], logs: Any) -> Any:
        """Replace a call of `model.train_function`: consume its data without training."""

    def sum_over_ranks(self, tensor: Any) -> Any:
        """Return the sum of a tensor over all ranks. Its gradient is summed over the ranks too."""
        return self.allreduce(tensor, "moments", Sum, 1.0, 1.0, self.compression.none)

    def as_written(self, function: Function) -> Function:
        """Keep the framework's compiler from rewriting a function, and those that it calls."""
        return function

    def key_of(self, variable: Any) -> int:
        """Return a number that identifies a variable while it lives."""
        return id(variable)

    def is_sharded(self, variable: Any) -> bool:
        """Return whether each rank holds a different shard of this variable."""
        return False

    def read(self, variables: Sequence[Any]) -> list[Any]:
        """Return copies of the values, as NumPy arrays."""
        return [keras.ops.convert_to_numpy(variable.value) for variable in variables]

    def write(self, variables: Sequence[Any], arrays: Sequence[Any]) -> None:
        """Assign copies of these values to the variables."""
        for variable, array in zip(variables, arrays):
            variable.assign(array.copy())

    def global_variables(self) -> list[Any] | None:
        """Return all variables in TensorFlow's graph mode, and else None."""
        return None

    def fetch_variables(self, model: Any) -> None:
        """Bring the variables of a model up to date, in the middle of `fit`."""
        return

    def finish_steps(self) -> None:
        """Wait for the steps that are still running, so that their collectives come first."""
        return

    def retrace(self, layers: Sequence[Any]) -> None:
        """Drop the traced functions of these models and layers, whose constants have changed."""
        return

    def abandon_step(self, model: Any) -> None:
        """Make the variables of a model ready to be restored, after a step has failed."""
        return

    def outside_step(self) -> ContextManager[Any]:
        """Return a scope in which variables can be created, even while a step is traced."""
        return contextlib.nullcontext()

    def new_variable(self, shape: Sequence[int], dtype: Any, name: str) -> Any:
        """Return a variable of zeros that belongs to no model."""
        return keras.Variable("zeros", tuple(shape), dtype, trainable=False, name=name)

    def densify(self, gradient: Any, is_allowed: bool) -> Any:
        """Return a gradient that can be added to a variable."""
        return gradient

    def after(self, *updates: Any) -> ContextManager[Any]:
        """Return a scope whose operations run after these."""
        return contextlib.nullcontext()

    def snapshot(self, variable: Any) -> Any:
        """Return the current value, as a tensor that later assignments do not change."""
        return keras.ops.copy(variable.value)

    def clear(self, variable: Any) -> Any:
        """Assign zeros."""
        return variable.assign(keras.ops.zeros_like(variable.value))

    def is_traced(self, tensor: Any) -> bool:
        """Return whether a tensor is symbolic, so that only the compiled step knows its value."""
        return False

    def select(self, condition: Any, then: Any, otherwise: Any) -> Any:
        """Return one of two tensors."""
        return keras.ops.where(condition, then, otherwise)

    def branch(
        self,
        condition: Any,
        then: Callable[[], Any],
        otherwise: Callable[[], Any],
        state: Sequence[Any],
    ) -> Any:
        """Call one of two functions, which update the variables in `state` and list the updates."""
        return then() if condition else otherwise()

    def reductions_by_tapes(self, variables: Sequence[Any]) -> list[tuple[Any, ProcessSet | None]]:
        """Return the variables that a distributed tape has seen, each with its set or None."""
        return []

    def differentiate(
        self, loss: Any, var_list: Any, grad_loss: Any, tape: Any, scale: Callable[[Any], Any]
    ) -> list[tuple[Any, Any]]:
        """Return the pairs of gradient and variable for `scale(loss)`."""
        raise NotImplementedError("_compute_gradients needs the TensorFlow backend of Keras")


def has_64_bits(value: Any) -> bool:
    """Return whether `value` is, or contains, a NumPy value that Keras would cast to 32 bits."""
    if isinstance(value, (list, tuple)):
        return any(map(has_64_bits, value))
    return isinstance(value, (np.ndarray, np.generic)) and value.dtype.name.endswith("64")
