"""The collectives that move tensors without combining them, and `join`.

A tensor of strings is sent as two tensors: the lengths and the bytes.
"""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow as tf

from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.common.waiting import record_join
from horovod.tensorflow.launch import as_group, choose_name, launch, launch_by_type, place
from horovod.tensorflow.queries import rank_op


def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    """Return the tensors of all ranks, concatenated along the first dimension in rank order.

    Only the first dimension may differ between ranks. The other arguments are those of `allreduce`.
    """
    name, tensor = _named("Allgather", name, tensor)
    where = place(process_set, ignore_name_scope)
    if tensor.dtype == tf.string:
        return _allgather_strings(tensor, name, where)
    return launch("Allgather", name, tensor, **where)


def grouped_allgather(
    tensors: Sequence[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[tf.Tensor]:
    """Allgather several tensors, and return a list. Tensors of one type share one op."""
    tensors = as_group(tensors)
    if any(tf.convert_to_tensor(each).dtype == tf.string for each in tensors):
        return [allgather(each, name, ignore_name_scope, process_set) for each in tensors]
    where = place(process_set, ignore_name_scope)
    return launch_by_type("GroupedAllgather", name, tensors, **where)


def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    """Return a copy of the root's tensor on every rank.

    `tensor` must have the same shape and type on all ranks. `root_rank` is numbered in the whole
    job. The other arguments are those of `allreduce`.
    """
    name, tensor = _named("Broadcast", name, tensor)
    where = place(process_set, ignore_name_scope)
    if tensor.dtype == tf.string:
        return _broadcast_strings(tensor, root_rank, name, where)
    return launch("Broadcast", name, tensor, root_rank=root_rank, **where)


def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor | tuple[tf.Tensor, tf.Tensor]:
    """Split the rows of `tensor` among the ranks, and return the received rows in rank order.

    Rank r gets the next `splits[r]` rows. Without `splits` the parts are equal. The other arguments
    are those of `allreduce`.

    Returns:
        The received rows. If `splits` is given, a pair of those rows and a tensor with the number
            of rows from each rank.
    """
    name, tensor = _named("Alltoall", name, tensor)
    where = place(process_set, ignore_name_scope)
    rows = tf.convert_to_tensor([] if splits is None else splits, dtype_hint=tf.int32)
    if rows.dtype != tf.int32:
        raise tf.errors.InvalidArgumentError(
            None, None, f"splits must be a tensor of 32-bit integers, not of {rows.dtype.name}"
        )
    if tensor.dtype == tf.string:
        output, received = _alltoall_strings(tensor, rows, name, where)
    else:
        output, received = launch("Alltoall", name, tensor, rows, **where)
    return output if splits is None else (output, received)


def join() -> tf.Tensor:
    """Signal that this rank has run out of data, and wait until every rank has called `join`.

    Meanwhile the other ranks' allreduces continue. This rank contributes nothing to them, but still
    counts in the divisor of `Average`. Their other collectives fail.

    Returns:
        The last rank to join, which is the same on every rank.
    """
    last_rank = launch("Join", None)
    if tf.executing_eagerly():
        record_join()
    return last_rank


def _named(kind: str, name: str | None, tensor: Any) -> tuple[str | None, tf.Tensor]:
    if not tf.executing_eagerly():
        name = choose_name(kind, name, [tensor])
    return name, tf.convert_to_tensor(tensor)


def _allgather_strings(tensor: tf.Tensor, name: str | None, place: dict[str, Any]) -> tf.Tensor:
    """Concatenate the strings of all ranks."""
    lengths, data = _take_apart(tensor)
    name = choose_name("Allgather", name, [tensor])
    return _put_together(
        launch("Allgather", name, lengths, **place),
        launch("Allgather", f"{name}_bytes", data, **place),
    )


def _broadcast_strings(
    tensor: tf.Tensor, root: int, name: str | None, place: dict[str, Any]
) -> tf.Tensor:
    """Return the root's strings, whose lengths may differ from ours."""
    lengths, data = _take_apart(tensor)
    name = choose_name("Broadcast", name, [tensor])
    offered = data[: tf.size(data) * tf.cast(tf.equal(rank_op(), root), tf.int32)]
    return _put_together(
        launch("Broadcast", name, lengths, root_rank=root, **place),
        launch("Allgather", f"{name}_bytes", offered, **place),
    )


def _alltoall_strings(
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
