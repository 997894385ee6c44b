"""Remembers which gradients have been reduced, so that a tape and an optimizer do it only once.

A gradient that a reducer has returned carries a mark. In a graph, what is computed from such
gradients is known by its inputs. Elsewhere, as after clipping in eager mode, all that is known is
an announcement: that a reduced gradient of this variable is on its way.
"""

from __future__ import annotations

import enum
import re
import weakref
from typing import Any, NamedTuple

import tensorflow as tf

from horovod.common.process_sets import ProcessSet

_MARK = "_horovod_sources"
_VARIABLE_READS = frozenset(("ReadVariableOp", "Variable", "VariableV2"))
_OPAQUE = frozenset(
    ("Placeholder", "PlaceholderV2", "PlaceholderWithDefault", "Enter", "RefEnter", "NextIteration")
)
_BACKWARD_PASS = re.compile(r"(^|/)(gradient_tape|gradients)(_\d+)?/")


class _Sources(enum.Flag):
    """What a tensor is made of, beside constants and variables."""

    NONE = 0
    REDUCED = enum.auto()
    KEPT_LOCAL = enum.auto()
    BACKWARD_PASS = enum.auto()
    UNKNOWN = enum.auto()


class Announcement(NamedTuple):
    """What has been done to a variable's gradient."""

    process_set: ProcessSet | None  # None if it stays local.
    is_from_elsewhere: bool  # Its graph may have stopped running long ago.


class _EagerMode:
    pass


_EAGER_MODE = _EagerMode()
# By the variable's id, and then by the graph that computes the gradient.
_announced: dict[int, weakref.WeakKeyDictionary[object, ProcessSet | None]] = {}


def mark(gradient: Any, is_local: bool) -> None:
    """Note that `gradient` has been reduced, or is meant to differ between ranks."""
    tensor = _values_of(gradient)
    if isinstance(tensor, tf.Tensor) and not hasattr(tensor, _MARK):
        setattr(tensor, _MARK, _Sources.KEPT_LOCAL if is_local else _Sources.REDUCED)


def announce(variable: Any, process_set: ProcessSet | None) -> None:
    """Note that a gradient of `variable` has been reduced in this set, or kept local for None."""
    if id(variable) not in _announced:
        weakref.finalize(variable, _announced.pop, id(variable))
        _announced[id(variable)] = weakref.WeakKeyDictionary()
    _announced[id(variable)][_current_graph()] = process_set


def take_announcement(variable: Any, is_recognized: bool) -> Announcement | None:
    """Return the announcement for a variable whose gradient is being applied, if there is one."""
    by_graph, here = _announced.get(id(variable)), _current_graph()
    if not by_graph:
        return None
    if here not in by_graph:
        return Announcement(list(by_graph.values())[-1], True)
    # A graph makes a new gradient at each run, so it is forgotten only once its use has been seen.
    is_used_up = is_recognized or here is _EAGER_MODE
    return Announcement(by_graph.pop(here) if is_used_up else by_graph[here], False)


class Inspector:
    """Tells reduced gradients from others. It remembers the ops that it has been through."""

    def __init__(self) -> None:
        self._sources: dict[tf.Operation, _Sources] = {}

    def is_reduced(self, gradient: Any) -> bool:
        """Return whether `gradient` is certain to need no reduction."""
        tensor = _values_of(gradient)
        return hasattr(tensor, _MARK) or self._sources_of(tensor) is _Sources.REDUCED

    def is_plain(self, gradient: Any) -> bool:
        """Return whether `gradient` is certain to come from a backward pass, and no reducer."""
        return self._sources_of(_values_of(gradient)) & ~_Sources.UNKNOWN is _Sources.BACKWARD_PASS

    def _sources_of(self, tensor: Any) -> _Sources:
        if hasattr(tensor, _MARK) or not tf.is_symbolic_tensor(tensor):
            return getattr(tensor, _MARK, _Sources.UNKNOWN)
        unknown = [tensor.op]
        while unknown:  # No recursion, since graphs are deep.
            op = unknown.pop()
            missing = self._judge(op)
            if missing:
                unknown += [op, *missing]
        return self._sources[tensor.op]

    def _judge(self, op: tf.Operation) -> list[tf.Operation]:
        """Return the ops that must be judged first."""
        sources, inputs = _Sources.NONE, []
        if op in self._sources:
            return []
        if _BACKWARD_PASS.search(op.name):
            sources = _Sources.BACKWARD_PASS
        elif op.type in _OPAQUE or (op.op_def.is_stateful and op.type not in _VARIABLE_READS):
            sources = _Sources.UNKNOWN
        elif op.type not in _VARIABLE_READS:
            inputs = list(op.inputs)
        unmarked = (each.op for each in inputs if not hasattr(each, _MARK))
        missing = [each for each in unmarked if each not in self._sources]
        if not missing:
            for each in inputs:
                sources |= getattr(each, _MARK) if hasattr(each, _MARK) else self._sources[each.op]
            self._sources[op] = sources
        return missing


def _values_of(gradient: Any) -> Any:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def _current_graph() -> object:
    return _EAGER_MODE if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
