"""Finds out whether a gradient is already reduced, so that a tape and an optimizer do it once.

A tensor that a tape has returned carries a mark. An unmarked tensor may have been computed from a
reduced gradient, as by clipping, if its variable has a reduced gradient that is not yet applied. In
that case the values decide: reduced gradients are the same on all ranks.
"""

from __future__ import annotations

import enum
import functools
import weakref
from typing import Any, NamedTuple, Sequence

import tensorflow as tf

from horovod.common.process_sets import ProcessSet
from horovod.common.reduce_ops import Max
from horovod.tensorflow.reductions import allreduce

_MARK = "_horovod_origin"
# Ranks on different processors may round differently when they clip.
_TOLERANCE = 2**-16
_NOT_FINITE = 1e30


class Origin(enum.IntEnum):
    """Where a gradient comes from. If the ranks disagree, the maximum is used."""

    ABSENT = 0
    REDUCED = 1  # Or kept local on purpose.
    UNKNOWN = 2
    PLAIN = 3


class Reduction(NamedTuple):
    """What a tape, or `compute_gradients`, has last done to a variable's gradient."""

    process_set: ProcessSet | None  # None if the gradient was kept local.
    has_local_ones: bool  # Whether the same call kept any gradient local.
    pending: int  # How many such gradients have been computed eagerly, and not applied yet.
    # The graphs that compute such a gradient. We cannot see when they run, so theirs always count
    # as pending.
    graphs: weakref.WeakSet[tf.Graph]
    is_from_graph: bool


_reductions: dict[int, Reduction] = {}  # By the variable's id.


def mark(gradient: Any, origin: Origin) -> None:
    """Record the origin on this tensor object."""
    tensor = _values_of(gradient)
    if isinstance(tensor, tf.Tensor):
        setattr(tensor, _MARK, origin)


def note_reduction(variable: Any, process_set: ProcessSet | None, has_local_ones: bool) -> None:
    """Record that a gradient of `variable` was reduced in this set, or kept local for None."""
    if not isinstance(variable, tf.Variable):
        return
    earlier = _reductions.get(id(variable))
    if earlier is None:
        _mark_plain_tapes()
        weakref.finalize(variable, _reductions.pop, id(variable))
        earlier = Reduction(process_set, has_local_ones, 0, weakref.WeakSet(), False)
    is_eager = tf.executing_eagerly()
    if not is_eager:
        earlier.graphs.update(_enclosing_graphs())
    pending, is_from_graph = earlier.pending + is_eager, earlier.is_from_graph or not is_eager
    _reductions[id(variable)] = Reduction(
        process_set, has_local_ones, pending, earlier.graphs, is_from_graph
    )


def note_update(variable: Any) -> None:
    """Record that an optimizer has been given a gradient of `variable`."""
    reduction = _reductions.get(id(variable))
    if reduction is not None and reduction.pending and tf.executing_eagerly():
        _reductions[id(variable)] = reduction._replace(pending=reduction.pending - 1)


def last_reduction(variable: Any) -> Reduction | None:
    """Return the last reduction of `variable`'s gradient that came before an update, or None."""
    return _reductions.get(id(variable))


def origin_of(gradient: Any, variable: Any, averaged_in: ProcessSet | None) -> Origin:
    """Return what is certain about a gradient without looking at its values.

    `averaged_in` is the set in which the caller averages, or None if it uses another op.
    """
    marked: Origin | None = getattr(_values_of(gradient), _MARK, None)
    reduction = _reductions.get(id(variable))
    if marked or reduction is None or not (reduction.pending or reduction.is_from_graph):
        return marked or Origin.PLAIN
    # Ranks may trace a function at different times, so the result should not depend on what other
    # code has done. We can ignore other code where averaging twice changes nothing.
    is_harmless = averaged_in is not None and reduction.process_set is averaged_in
    is_harmless &= isinstance(gradient, tf.Tensor) and not tf.executing_eagerly()
    is_from_elsewhere = is_harmless and reduction.graphs.isdisjoint(_enclosing_graphs())
    return Origin.PLAIN if is_from_elsewhere and not reduction.has_local_ones else Origin.UNKNOWN


def differ(gradients: Sequence[Any], process_set: ProcessSet, ignores_scale: bool) -> tf.Tensor:
    """Return whether any of these gradients is not the same on all ranks of the set."""
    projections, norms = map(tf.stack, zip(*map(_project, gradients)))
    if ignores_scale:
        total = tf.norm(norms)
        projections, norms = (tf.math.divide_no_nan(each, total) for each in (projections, norms))
    is_finite = tf.math.is_finite(projections) & tf.math.is_finite(norms)
    projections = tf.where(is_finite, projections, _NOT_FINITE)
    # Sending both signs lets one Max find the maximum and the minimum.
    own = tf.stack([projections, -projections, tf.where(is_finite, norms, 0.0)])
    greatest = allreduce(own, op=Max, name="comparison", process_set=process_set)
    return tf.reduce_any(greatest[0] + greatest[1] > _TOLERANCE * greatest[2])


def _project(gradient: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the sum of the elements, each times a pseudo-random factor, and their norm."""
    values = tf.cast(_values_of(gradient), tf.float32)
    columns = tf.concat([[1], tf.shape(values)], 0)[-1]
    matrix = tf.reshape(values, [tf.size(values) // tf.maximum(columns, 1), columns])
    rows = tf.range(tf.shape(matrix)[0])
    sums = tf.linalg.matvec(matrix, _noise(tf.range(columns)))
    projection = tf.reduce_sum(sums * _noise(rows))
    norm = tf.sqrt(2 * tf.nn.l2_loss(values))
    if isinstance(gradient, tf.IndexedSlices):
        # Ignore slices of zeros: under XLA, each rank pads with a different number of them.
        is_nonzero = tf.not_equal(values, 0)
        is_used = tf.cast(tf.reduce_any(is_nonzero, tf.range(1, tf.rank(values))), tf.float32)
        places = is_used * _noise(gradient.indices) * _noise(tf.range(tf.size(is_used)))
        projection += tf.math.divide_no_nan(norm * tf.reduce_sum(places), tf.norm(is_used))
    return projection, norm


def _noise(indices: tf.Tensor) -> tf.Tensor:
    small = tf.cast(indices % 2053, tf.int32)
    scrambled = (small * small % 2053 * 1543 + small * 769) % 2053
    return tf.cast((scrambled % 2 * 2 - 1) * (scrambled + 2048), tf.float32) / 2048


def _enclosing_graphs() -> list[tf.Graph]:
    """Return the graph that is being built, and those of the functions and branches around it."""
    graphs = [tf.compat.v1.get_default_graph()]
    while getattr(getattr(graphs[-1], "outer_graph", None), "building_function", False):
        graphs.append(graphs[-1].outer_graph)
    return graphs


def _values_of(gradient: Any) -> Any:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


@functools.lru_cache(maxsize=None)
def _mark_plain_tapes() -> None:
    """From now on, have every tape mark its results, so that they need no comparison."""
    differentiate = tf.GradientTape.gradient

    @functools.wraps(differentiate)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        gradients = differentiate(*args, **kwargs)
        for each in tf.nest.flatten(gradients):
            if not hasattr(_values_of(each), _MARK):
                mark(each, Origin.PLAIN)
        return gradients

    tf.GradientTape.gradient = tf.autograph.experimental.do_not_convert(gradient)
