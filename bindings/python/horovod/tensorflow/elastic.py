"""Elastic training, which continues when workers join or leave.

A script keeps its progress in a state, and commits it now and then:

    @hvd.elastic.run
    def train(state):
        while state.step < steps:
            take_a_step()
            state.step += 1
            state.commit()

    train(hvd.elastic.TensorFlowState(model.variables, step=0))
"""

from __future__ import annotations

import contextlib
import re
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, TypeVar

import tensorflow as tf

from horovod.common.elastic import ObjectState, State, check_shapes, run_fn
from horovod.common.exceptions import HorovodInternalError
from horovod.common.layout import rank
from horovod.common.life_cycle import rejoin
from horovod.common.objects import broadcast_object
from horovod.tensorflow.variables import broadcast_variables, unwrap

__all__ = ["ObjectState", "State", "TensorFlowKerasState", "TensorFlowState", "run"]  # noqa: F822

_Result = TypeVar("_Result")

_OUR_OP = re.compile(
    r"Horovod(Grouped)?(Allreduce|Allgather|Broadcast|Alltoall|Reducescatter|Join|Step)"
)
_ENDING = re.compile(r"\[Horovod job (ended|failed)\]")  # As fault.cc writes it.


def run(func: Callable[..., _Result]) -> Callable[..., _Result]:
    """Decorate `func(state, ...)`, so that it is called again whenever the workers change.

    Before each call, rank 0's state is copied to every rank. After a failure that is the last
    committed state, and otherwise the current one. Call `init` first. TensorFlow's errors
    propagate, unless a failure of the job caused them.
    """
    return run_fn(func, rejoin, _translating)


class TensorFlowState(ObjectState):
    """An elastic state of TensorFlow variables and Python values.

    Args:
        variables: The variables to track. The default is the global variables of a `tf.compat.v1`
            graph. Their snapshots are kept in host memory.
        session: In graph mode, the session in which the variables are initialized. The default is
            TensorFlow's default session.
        **kwargs: Python values to track. Each becomes an attribute.
    """

    def __init__(
        self, variables: Iterable[Any] | None = None, session: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(broadcast_object, rank, **kwargs)
        self.variables = list(tf.compat.v1.global_variables() if variables is None else variables)
        self.session = session or tf.compat.v1.get_default_session()
        self._broadcast = None
        if not tf.executing_eagerly():
            if self.session is None:
                raise ValueError("In a graph, TensorFlowState needs a session; pass session=")
            # Build the op now, since the graph may be finalized later.
            with self.session.graph.as_default():
                self._broadcast = broadcast_variables(self.variables, 0)
        self._take_snapshot()

    def restore(self) -> None:
        """Roll the variables and the values back to the snapshot."""
        super().restore()
        if self._broadcast is None:
            for variable, value in self._saved_variables:
                variable.assign(value)
        else:  # Feed their initializers, which adds no op to the graph.
            feeds = {each.initializer.inputs[1]: value for each, value in self._saved_variables}
            self.session.run([each.initializer for each, _ in self._saved_variables], feeds)

    def _take_snapshot(self) -> None:
        variables = list(map(unwrap, self.variables))
        if self._broadcast is None:
            values = [each.numpy() for each in variables]
        else:
            values = self.session.run(variables)
        super()._take_snapshot()
        self._saved_variables = list(zip(variables, values))

    def _identity(self) -> dict[str, Any]:
        return {**super()._identity(), "kind": "TensorFlowState"}

    def _saved(self) -> Any:
        return {
            "values": super()._saved(),
            "variables": [each for _, each in self._saved_variables],
        }

    def _load(self, saved: Any, folder: Path) -> None:
        variables = list(map(unwrap, self.variables))
        check_shapes(saved["variables"], variables)
        super()._load(saved["values"], folder)
        self._saved_variables = list(zip(variables, saved["variables"]))

    def _receive_values(self) -> None:
        if self._broadcast is None:
            broadcast_variables(self.variables, 0)
        else:
            self.session.run(self._broadcast)
        super()._receive_values()


def __getattr__(name: str) -> Any:
    if name != "TensorFlowKerasState":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from horovod._keras.elastic import TensorFlowKerasState

    return TensorFlowKerasState


@contextlib.contextmanager
def _translating() -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        ending = _ENDING.search(error.message)
        is_ours = isinstance(error, tf.errors.UnknownError) and _OUR_OP.search(error.message)
        if not ending and not is_ours:
            raise
        failure = HorovodInternalError(error.message)
        failure.job_has_failed = ending is not None and ending[1] == "failed"
        raise failure from error
