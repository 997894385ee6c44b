"""Remembers which gradients have been reduced, so that a tape and an optimizer do it only once.

A gradient that a reducer has returned carries a mark. In a graph, what is computed from only such
gradients, constants and variables is known by its inputs. Elsewhere, as after clipping in eager
mode, all that is known is that a reduced gradient of this variable is on its way.
"""

from __future__ import annotations

import enum
import weakref
from typing import Any, Dict, Optional

import tensorflow as tf

from horovod.common.process_sets import ProcessSet

_MARK = "_horovod_reduced"
_VARIABLE_READS = frozenset(("ReadVariableOp", "Variable", "VariableV2"))
_OPAQUE = frozenset(
    ("Placeholder", "PlaceholderV2", "PlaceholderWithDefault", "Enter", "RefEnter", "NextIteration")
)

# By the graph that computes it, or 0 for eager mode: its process set, or None if it stays local.
_Pending = Dict[int, Optional[ProcessSet]]
_pending: dict[int, _Pending] = {}  # By the variable's id.


class _Source(enum.IntEnum):
    CONSTANT = 0
    REDUCED = 1
    LOCAL = 2


def mark(gradient: Any) -> None:
    """Note that `gradient` needs no reduction."""
    tensor = _values_of(gradient)
    if isinstance(tensor, tf.Tensor):
        setattr(tensor, _MARK, True)
    if tf.is_symbolic_tensor(tensor):  # Other graphs need not be searched.
        setattr(tensor.graph, _MARK, True)


def announce(variable: Any, process_set: ProcessSet | None) -> None:
    """Note that a gradient of `variable` has been reduced in this set, or kept local for None."""
    if id(variable) not in _pending:
        weakref.finalize(variable, _pending.pop, id(variable))
    _pending.setdefault(id(variable), {})[_current_graph()] = process_set


def take_announcement(variable: Any, is_recognized: bool) -> list[ProcessSet | None]:
    """Return the latest announcement for a variable whose gradient is being applied, if any."""
    pending = _pending.get(id(variable), {})
    latest = list(pending.values())[-1:]
    # A graph makes a new gradient at each run, so it is forgotten only once its use has been seen.
    if is_recognized or tf.executing_eagerly():
        pending.pop(_current_graph(), None)
    return latest


class Inspector:
    """Tells reduced gradients from others. It remembers the ops that it has been through."""

    def __init__(self) -> None:
        self._sources: dict[tf.Operation, _Source] = {}

    def is_reduced(self, gradient: Any) -> bool:
        """Return whether `gradient` is certain to need no reduction."""
        tensor = _values_of(gradient)
        if hasattr(tensor, _MARK):
            return True
        if not tf.is_symbolic_tensor(tensor) or not hasattr(tensor.graph, _MARK):
            return False
        unknown = [tensor.op]
        while unknown:  # No recursion, since graphs are deep.
            op = unknown.pop()
            missing = self._judge(op)
            if missing is not None:
                unknown += [op, missing]
        return self._sources[tensor.op] is _Source.REDUCED

    def _judge(self, op: tf.Operation) -> tf.Operation | None:
        """Return an op that must be judged first, if there is one."""
        source = _Source.CONSTANT
        if op.type in _OPAQUE or (op.op_def.is_stateful and op.type not in _VARIABLE_READS):
            source = _Source.LOCAL
        for tensor in () if op.type in _VARIABLE_READS else op.inputs:
            if source is _Source.LOCAL:
                break
            known = _Source.REDUCED if hasattr(tensor, _MARK) else self._sources.get(tensor.op)
            if known is None:
                return tensor.op
            source = max(source, known)
        self._sources[op] = source
        return None


def _values_of(gradient: Any) -> Any:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def _current_graph() -> int:
    return 0 if tf.executing_eagerly() else id(tf.compat.v1.get_default_graph())
