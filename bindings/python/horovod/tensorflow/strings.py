"""Collectives on tensors of strings, which travel as their lengths and their bytes."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from horovod.tensorflow.launch import choose_name, launch
from horovod.tensorflow.queries import rank_op


def allgather(tensor: tf.Tensor, name: str | None, place: dict[str, Any]) -> tf.Tensor:
    """Join the rows of all ranks."""
    lengths, data = _take_apart(tensor)
    name = choose_name("Allgather", name, [tensor])
    return _put_together(
        launch("Allgather", name, lengths, **place),
        launch("Allgather", f"{name}_bytes", data, **place),
    )


def broadcast(tensor: tf.Tensor, root: int, name: str | None, place: dict[str, Any]) -> tf.Tensor:
    """Return the root's strings, whose lengths may differ from ours."""
    lengths, data = _take_apart(tensor)
    name = choose_name("Broadcast", name, [tensor])
    offered = data[: tf.size(data) * tf.cast(tf.equal(rank_op(), root), tf.int32)]
    return _put_together(
        launch("Broadcast", name, lengths, root_rank=root, **place),
        launch("Allgather", f"{name}_bytes", offered, **place),
    )


def alltoall(
    tensor: tf.Tensor, splits: tf.Tensor, name: str | None, place: dict[str, Any]
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the rows from all ranks, and their number from each."""
    lengths, data = _take_apart(tensor)
    name = choose_name("Alltoall", name, [tensor])
    their_lengths, received = launch("Alltoall", name, lengths, splits, **place)
    ranks, rows = tf.size(received), tf.shape(lengths)[0]
    sent = tf.concat([splits, tf.fill([ranks], rows // ranks)], 0)[:ranks]
    row_bytes = tf.reduce_sum(lengths, axis=tf.range(1, tf.rank(lengths)))
    receivers = tf.repeat(tf.range(ranks), sent)
    sent_bytes = tf.math.unsorted_segment_sum(row_bytes[: tf.size(receivers)], receivers, ranks)
    their_data, _ = launch("Alltoall", f"{name}_bytes", data, sent_bytes, **place)
    return _put_together(their_lengths, their_data), received


def _take_apart(tensor: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    joined = tf.strings.reduce_join(tf.reshape(tensor, [-1]))
    return tf.strings.length(tensor), tf.io.decode_raw(joined, tf.uint8)


def _put_together(lengths: tf.Tensor, data: tf.Tensor) -> tf.Tensor:
    characters = tf.gather([bytes([code]) for code in range(256)], tf.cast(data, tf.int32))
    flat = tf.reshape(lengths, [-1])
    strings = tf.strings.substr(
        tf.strings.reduce_join(characters), tf.cumsum(flat, exclusive=True), flat
    )
    return tf.ensure_shape(tf.reshape(strings, tf.shape(lengths)), lengths.shape)
