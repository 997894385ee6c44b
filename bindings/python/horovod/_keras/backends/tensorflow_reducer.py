"""Reduces gradients with the ops of `horovod.tensorflow`, and compares the ranks' weights once."""

from __future__ import annotations

import sys
from typing import Any, Sequence

import tensorflow as tf

import horovod.tensorflow as hvd
from horovod._keras import drift
from horovod._keras.settings import Settings
from horovod.tensorflow import provenance
from horovod.tensorflow.gradients import GradientReducer
from horovod.tensorflow.launch import is_compiling
from horovod.tensorflow.variables import unwrap


class WatchfulReducer:
    """A `Reducer`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._reducer = GradientReducer(
            str(settings.name),
            compression=settings.compression,
            sparse_as_dense=settings.sparse_as_dense,
            op=settings.op,
            gradient_predivide_factor=settings.gradient_predivide_factor,
            groups=settings.groups,
            process_set=settings.process_set,
            scale_local_gradients=settings.scale_local_gradients,
            device_dense=settings.device_dense,
            device_sparse=settings.device_sparse,
        )
        self._steps: Any = None
        self._has_unreported_drift: Any = None

    def add_local(self, variable: Any) -> None:
        """Never reduce the gradient of this variable."""
        self._reducer.add_local(variable)

    def reduce(
        self, gradients: Sequence[Any], variables: Sequence[Any], *, is_early: bool = False
    ) -> list[Any]:
        """Return the reduced gradients. With `is_early`, they may come here again."""
        shared = [each for each in map(unwrap, variables) if not self._reducer.is_local(each)]
        if is_early or not shared or not self._can_probe(gradients):
            return self._reducer.reduce(gradients, variables, is_early=is_early)
        if self._steps is None:
            with tf.init_scope():
                self._steps = tf.Variable(0, dtype=tf.int64, trainable=False)
                self._has_unreported_drift = tf.Variable(False, trainable=False)
        chosen = drift.choose(shared)
        is_time = tf.equal(self._steps.assign_add(1), drift.CHECKED_STEP)
        probe = tf.cond(is_time, lambda: _make_probe(chosen), lambda: tf.zeros(1 + len(chosen)))
        *reduced, reduced_probe = self._reducer.reduce(
            [*gradients, probe], [*variables, self._steps]
        )
        tf.cond(is_time, lambda: self._judge(probe, reduced_probe), lambda: None)
        return reduced

    def report_drift(self) -> None:
        """Warn of different weights, if a step under XLA, which cannot print, has found them."""
        flag = self._has_unreported_drift
        if flag is not None and tf.executing_eagerly() and flag.numpy():
            flag.assign(False)
            drift.warn()

    def _can_probe(self, gradients: Sequence[Any]) -> bool:
        builtin = hvd.Compression.none, hvd.Compression.fp16, hvd.Compression.bf16
        first = next((each for each in gradients if each is not None), None)
        return (
            # A session would have to initialize the counter, and to ask for the verdict.
            tf.compat.v1.executing_eagerly_outside_functions()
            and drift.is_wanted(self._settings.process_set)
            and self._settings.compression in builtin  # Another may lose anything.
            # The probe would travel alone.
            and first is not None
            and not provenance.Inspector().is_reduced(first)
        )

    def _judge(self, probe: Any, reduced: Any) -> None:
        has_drifted = tf.reduce_any(drift.differ(probe, reduced))
        if tf.executing_eagerly():
            if has_drifted:
                drift.warn()
        elif is_compiling():
            self._has_unreported_drift.assign(has_drifted)
        else:
            tf.cond(has_drifted, _print_warning, lambda: None)


def _make_probe(variables: Sequence[Any]) -> Any:
    starts = (tf.reshape(each, [-1])[: drift.ELEMENTS_PER_VARIABLE] for each in variables)
    return tf.stack([1.0, *(tf.reduce_sum(tf.abs(tf.cast(each, tf.float32))) for each in starts)])


def _print_warning() -> None:
    tf.print(f"RuntimeWarning: {drift.MESSAGE}", output_stream=sys.stderr)
