"""Rank and size as int32 tensors that are read at run time, so they follow an elastic reset."""

from __future__ import annotations

import tensorflow as tf

from horovod.tensorflow.launch import launch


def size_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """Return an op with the size of the set that has this id. The default is the whole job."""
    return launch("Size", name, process_set_id=process_set_id)


def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """Return an op that gives 1 if this rank is in the set with this id, and else 0.

    It gives -1 before `init`, and -2 for an unknown id.
    """
    return launch("ProcessSetIncluded", name, process_set_id=process_set_id)


def rank_op(name: str | None = None) -> tf.Tensor:
    """Return an op with this process's rank in the job, as of when the op runs."""
    return launch("Rank", name)


def local_rank_op(name: str | None = None) -> tf.Tensor:
    """Return an op with this process's rank on its host, as of when the op runs."""
    return launch("LocalRank", name)


def local_size_op(name: str | None = None) -> tf.Tensor:
    """Return an op with the number of processes on this host, as of when the op runs."""
    return launch("LocalSize", name)
