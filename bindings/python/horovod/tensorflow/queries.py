"""The job's layout as int32 scalars that are read when a graph runs, so they follow a reset."""

from __future__ import annotations

import tensorflow as tf

from horovod.tensorflow.launch import launch


def size_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """Return the number of processes in the set with this id, by default in the job."""
    return launch("Size", name, process_set_id=process_set_id)


def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """Return 1 for a member of the set, else 0; -1 before `init`, and -2 for an unknown id."""
    return launch("ProcessSetIncluded", name, process_set_id=process_set_id)


def rank_op(name: str | None = None) -> tf.Tensor:
    """Return this process's number in the job."""
    return launch("Rank", name)


def local_rank_op(name: str | None = None) -> tf.Tensor:
    """Return this process's number among those of its host."""
    return launch("LocalRank", name)


def local_size_op(name: str | None = None) -> tf.Tensor:
    """Return the number of processes on this host."""
    return launch("LocalSize", name)
