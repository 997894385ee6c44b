"""Gathers the ranks' `IndexedSlices` with allreduces, where an allgather cannot run.

A rank that is in `join` takes part only in allreduces, and XLA compiles nothing else. The slices
are not summed by row, since the optimizers of Keras 3 square each slice separately.
"""

from __future__ import annotations

import secrets
from typing import Any

import tensorflow as tf

from horovod.common.life_cycle import is_elastic
from horovod.common.process_sets import ProcessSet, id_of, place_in, registration_hooks
from horovod.common.reduce_ops import Sum
from horovod.tensorflow import xla
from horovod.tensorflow.launch import place, set_id
from horovod.tensorflow.queries import rank_op, size_op
from horovod.tensorflow.reductions import allreduce, grouped_allreduce

_CHUNK_ELEMENTS = 1 << 16
_MOST_CHUNK_ROWS = 4096
# Some Keras optimizers take time quadratic in the number of rows, so padding must stay small.
_LEAST_CAPACITY = 128
_RANKS_OF_A_CHUNK = 64

# By process set id and device: an empty variable of the shape [position, size, 0]. XLA recompiles a
# function when a variable's shape changes, so one trace works for every size of an elastic job.
_places: dict[int, dict[str, Any]] = {}


def gather_beside_joined_ranks(
    slices: tf.IndexedSlices, op: int, process_set: ProcessSet, name: str
) -> tf.IndexedSlices:
    """Like `allreduce` of slices, but ranks that are in `join` contribute none."""
    rank, count = rank_op(), tf.size(slices.indices)
    own_count = tf.one_hot(rank, size_op(), count, 0)
    counts = allreduce(own_count, op=Sum, name=f"{name}_counts", process_set=process_set)
    rows = tf.range(count)[:, None] + tf.reduce_sum(counts[:rank])
    total = tf.reduce_sum(counts)
    values, indices = grouped_allreduce(
        [_spread(each, rows, total) for each in (slices.values, slices.indices)],
        op=Sum,
        name=f"{name}_padded",
        process_set=process_set,
    )
    if op != Sum:
        values /= tf.cast(size_op(set_id(process_set)), values.dtype)
    return tf.IndexedSlices(values, indices, slices.dense_shape)


def gather_under_xla(
    slices: tf.IndexedSlices, op: int, process_set: ProcessSet, name: str
) -> tf.IndexedSlices:
    """Like `allreduce` of slices, but padded with zeros to a length that XLA knows."""
    position, size = _place_under_xla(process_set)
    count, capacity = tf.size(slices.indices), _capacity(slices, size)
    own = [
        tf.one_hot(position, _round_up(size, _RANKS_OF_A_CHUNK), n, 0) for n in (count, capacity)
    ]
    counts, capacities = _sum_in_chunks(own, size, _RANKS_OF_A_CHUNK, process_set, f"{name}_counts")
    total = tf.reduce_sum(counts)

    def refuse() -> None:
        xla.step(
            f"{name}_refusal",
            secrets.randbits(31),  # A random layout makes the ranks disagree, so all fail.
            "one rank has less than half as many rows of a sparse gradient as the ranks have on "
            "average, and XLA fixes shapes in advance. Give the ranks batches of like sizes, or "
            "pass sparse_as_dense=True, or use jit_compile=False",
            **place(process_set),
        )

    tf.cond(tf.reduce_any((capacities > 0) & (capacities < total)), refuse, lambda: None)

    chunk_rows = _chunk_rows(slices)
    rows = tf.range(count)[:, None] + tf.reduce_sum(counts[:position])
    length = _round_up(capacity, chunk_rows)
    buffers = [_spread(each, rows, length) for each in (slices.values, slices.indices)]
    values, indices = _sum_in_chunks(buffers, total, chunk_rows, process_set, name)
    values, indices = values[:capacity], indices[:capacity]
    # The padding repeats a row that is in use, since some optimizers update every listed row.
    indices = tf.where(tf.range(capacity) < total, indices, indices[0])
    if op != Sum:
        values /= tf.cast(size, values.dtype)
    return tf.IndexedSlices(values, indices, slices.dense_shape)


def pad_for_xla(slices: tf.IndexedSlices, process_set: ProcessSet) -> tf.IndexedSlices:
    """Return the same gradient, with the shapes that `gather_under_xla` gives for this set."""
    _, size = _place_under_xla(process_set)
    count, capacity = tf.size(slices.indices), _capacity(slices, size)
    rows = tf.range(count)[:, None]
    values, indices = (_spread(each, rows, capacity) for each in (slices.values, slices.indices))
    indices = tf.where(tf.range(capacity) < count, indices, indices[0])
    return tf.IndexedSlices(values, indices, slices.dense_shape)


def _place_under_xla(process_set: ProcessSet) -> tuple[Any, Any]:
    """Return this rank's position and the set's size, as values that XLA knows when it compiles."""
    if not is_elastic():
        return place_in(process_set)
    by_device, shape = _places.setdefault(id_of(process_set), {}), [*place_in(process_set), 0]
    handle = xla.variable_handle(by_device, shape, shape=tf.TensorShape([None, None, 0]))
    if handle is None:
        raise NotImplementedError(
            "In a session of an elastic job, XLA cannot gather IndexedSlices. Pass "
            "sparse_as_dense=True, or use jit_compile=False"
        )
    position, size, _ = tf.unstack(tf.raw_ops.VariableShape(input=handle), 3)
    return position, size


def _update_places(process_set: ProcessSet) -> None:
    for device, variable in _places.get(id_of(process_set), {}).items():
        with tf.init_scope(), tf.device(device):
            variable.assign(tf.zeros([*place_in(process_set), 0]))


registration_hooks.append(_update_places)


def _sum_in_chunks(
    buffers: list[tf.Tensor], rows: Any, chunk_rows: int, process_set: ProcessSet, name: str
) -> list[tf.Tensor]:
    """Sum the first `rows` rows over the ranks. Each buffer is a whole number of chunks long.

    The shapes of an allreduce must be known while it is traced, and `rows` is not.
    """

    def reduce_chunk(start: tf.Tensor, buffers: list[tf.Tensor]) -> tuple[tf.Tensor, list[object]]:
        chunk = tf.range(chunk_rows) + start
        parts = [
            tf.ensure_shape(tf.gather(each, chunk), [chunk_rows, *each.shape[1:]])
            for each in buffers
        ]
        sums = grouped_allreduce(parts, op=Sum, name=name, process_set=process_set)
        return start + chunk_rows, [
            tf.tensor_scatter_nd_update(each, chunk[:, None], part)
            for each, part in zip(buffers, sums)
        ]

    _, sums = tf.while_loop(lambda start, _: start < rows, reduce_chunk, (tf.constant(0), buffers))
    return list(sums)


def _round_up(count: Any, unit: int) -> Any:
    return -(-count // unit) * unit


def _chunk_rows(slices: tf.IndexedSlices) -> int:
    rows: int = _CHUNK_ELEMENTS // max(slices.values.shape[1:].num_elements(), 1)
    return min(max(rows, 1), _MOST_CHUNK_ROWS)


def _capacity(slices: tf.IndexedSlices, size: Any) -> tf.Tensor:
    return tf.maximum(2 * size * xla.most_rows(slices.indices), _LEAST_CAPACITY)


def _spread(tensor: tf.Tensor, rows: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    """Return `length` rows of zeros, with the rows of `tensor` at the indices `rows`."""
    spread = tf.scatter_nd(rows, tensor, tf.concat([[length], tf.shape(tensor)[1:]], 0))
    spread.set_shape(tf.TensorShape([None]).concatenate(tensor.shape[1:]))
    return spread
