"""What the grouped operations share. A grouped op takes tensors of only one type."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

import tensorflow as tf

from horovod.tensorflow.launch import choose_name, launch


def as_group(tensors: Iterable[Any]) -> list[Any]:
    """Return the tensors of a grouped call."""
    if tf.is_tensor(tensors):
        raise TypeError("A grouped operation takes a list of tensors, not one tensor")
    return list(tensors)


def launch_by_type(
    kind: str, name: str | None, tensors: Sequence[Any], **attributes: Any
) -> list[tf.Tensor]:
    """Launch a grouped op for each type, and return the outputs in the order of `tensors`."""
    converted = list(map(tf.convert_to_tensor, tensors))
    by_type: dict[tf.DType, list[int]] = {}
    for index, tensor in enumerate(converted):
        by_type.setdefault(tensor.dtype, []).append(index)
    outputs: dict[int, tf.Tensor] = {}
    for indices in by_type.values():
        # From the originals, since a captured tensor is named by a counter of the process.
        own_name = choose_name(kind, name, [tensors[index] for index in indices])
        members = [converted[index] for index in indices]
        outputs.update(zip(indices, launch(kind, own_name, members, **attributes)))
    return [outputs[index] for index in range(len(converted))]
