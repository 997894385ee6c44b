"""The header by which the ranks agree on a step's gradients, and the replica check.

An eager step sends the header of `horovod.common.steps`. A graph uses the op `HorovodStep` instead,
which calls back into this module when a replica check is due.
"""

from __future__ import annotations

import secrets
import weakref
from typing import Any, Callable, Sequence

import tensorflow as tf

from horovod.common.array_replicas import ReplicaCheck
from horovod.common.gradient_lists import (
    agree_on_gradients,
    describe_layout_mismatch,
    describe_parameters,
    layout_of,
)
from horovod.common.process_sets import ProcessSet, id_of, set_with_id
from horovod.tensorflow import library, xla
from horovod.tensorflow.launch import is_compiling, launch, place

Rates = Callable[[], Sequence[Any]]  # Returns the variables that hold the learning rates.


class Header:
    """The header for one list of sources (variables or tensors). It keeps none of them alive."""

    def __init__(self, sources: Sequence[Any], process_set: ProcessSet) -> None:
        self.process_set, self._set_id = process_set, id_of(process_set)
        variables = (each for each in sources if isinstance(each, tf.Variable))
        self._variables = [weakref.ref(each) for each in variables if each.trainable]
        self._parameters = describe_parameters(list(map(_describe, sources)))
        self._check = ReplicaCheck(process_set)
        # Random, so that a graph that another process has saved cannot find one of our headers.
        self._key = secrets.randbits(62) + 1
        self._rates: Rates = tuple
        _by_key[self._key] = self

    def exchange(self, label: str, codes: Sequence[int], rates: Rates) -> list[int]:
        """Send the header of an eager step, and return the maximum of each code over all ranks."""
        wants_check = self._check.count_step()
        greatest, is_due = agree_on_gradients(
            self.process_set, label, self._parameters, codes, wants_check
        )
        if is_due:
            self._rates, self._set_id = rates, id_of(self.process_set)
            self.check_replicas(label, self._check.steps)
        return greatest

    def add_to_graph(
        self,
        tensors: Sequence[tf.Tensor],
        spec: dict[str, Any],
        codes: Sequence[int],
        missing: Sequence[str],
        rates: Rates,
        ignore_name_scope: bool,
    ) -> tuple[list[tf.Tensor], tf.Tensor | None]:
        """Add an op that fails on all ranks unless they have the same codes.

        The op also reduces `tensors`, with the attributes in `spec`. Under XLA there must be no
        tensors.

        Returns:
            The reduced tensors, and the number of ranks that are not in `join`. Under XLA, that
                number is None.
        """
        attributes = {
            "layout": layout_of(self._parameters, codes),
            "complaint": describe_layout_mismatch(missing, "pass unconnected_gradients='zero'"),
            **place(self.process_set, ignore_name_scope),
        }
        if is_compiling():
            xla.step("step", **attributes)
            return [], None
        # Python cannot read the variables of a session.
        if not tf.compat.v1.executing_eagerly_outside_functions():
            sums, members = launch("Step", "step", tensors, **spec, **attributes)
            return sums, members
        self._rates, self._set_id = rates, id_of(self.process_set)
        # With a negative key this rank requests no check, but takes part if others do.
        attributes["replica_check"] = self._key * (1 if self._check.monitor.is_watching else -1)
        with tf.control_dependencies(self._touch_variables()):
            sums, members = launch("Step", "step", tensors, **spec, **attributes)
        with tf.control_dependencies([members]):
            self._touch_variables()
        return sums, members

    def check_replicas(self, name: str, step: int) -> library.Request:
        """Compare the variables between the ranks, and return when to request the next check."""
        # The graph of an elastic job is still used after the set that it was traced for is gone.
        if (process_set := set_with_id(self._set_id)) is not self._check.process_set:
            self._check = ReplicaCheck(process_set)
        self._check.steps = step
        weights = [(each.name, each.numpy) for each in self._live_variables()]
        self._check.run(name, weights, (float(each.numpy()) for each in self._rates()))
        if not self._check.monitor.is_watching:
            return library.Request.NEVER
        return library.Request.NEXT_STEP if self._check.is_starting else library.Request.REGULAR

    def _live_variables(self) -> list[Any]:
        return [each for each in (reference() for reference in self._variables) if each is not None]

    def _touch_variables(self) -> list[tf.Operation]:
        """Return ops that order the check after earlier writes to the variables, and before later.

        `tf.function` keeps the order of ops that take a variable's handle.
        """
        by_device: dict[str, list[tf.Tensor]] = {}
        for each in self._live_variables():
            by_device.setdefault(each.device, []).append(each.handle)
        return [tf.raw_ops.IdentityN(input=handles)[0].op for handles in by_device.values()]


_headers: dict[object, Header] = {}
_by_key: weakref.WeakValueDictionary[int, Header] = weakref.WeakValueDictionary()


def header_for(sources: Sequence[Any], process_set: ProcessSet) -> Header:
    """Return the header for these sources. It is kept until one of its variables is freed."""
    key = process_set, *(id(each) if isinstance(each, tf.Variable) else 0 for each in sources)
    if key not in _headers:
        _headers[key] = Header(sources, process_set)
        for each in sources:
            if isinstance(each, tf.Variable):
                weakref.finalize(each, _headers.pop, key, None)
    return _headers[key]


def _describe(source: Any) -> str:
    if not isinstance(source, tf.Variable):
        return "a tensor"
    return f"{source.dtype.base_dtype.name} {source.shape}"


def _check_for_graph(key: int, name: str, step: int) -> library.Request:
    header = _by_key.get(abs(key))
    return library.Request.NEVER if header is None else header.check_replicas(name, step)


library.set_replica_check(_check_for_graph)
