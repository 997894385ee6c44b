"""Allreduce and reducescatter, of one tensor or a group."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import tensorflow as tf

from horovod.common.layout import size
from horovod.common.process_sets import ProcessSet, global_process_set, id_of
from horovod.common.reduce_ops import Adasum, Average, Sum, check_adasum, choose_op
from horovod.tensorflow import xla
from horovod.tensorflow.compression import Compression, Compressor
from horovod.tensorflow.launch import (
    as_group,
    choose_name,
    is_compiling,
    launch,
    launch_by_type,
    on_device,
    outside_layers,
    place,
)
from horovod.tensorflow.queries import size_op


def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    """Combine `tensor` over all ranks, element by element, and return the result.

    Args:
        tensor: A tensor or a variable with the same shape and type on all ranks. For
            `IndexedSlices`, the values and indices are gathered, and `op` must be `Average` or
            `Sum`.
        average: Deprecated form of `op`.
        device_dense: The device of the op for a dense tensor.
        device_sparse: The device of the ops for `IndexedSlices`.
        compression: Applied to a dense tensor before the reduction, and undone after it.
        op: `Average` (the default), `Sum`, `Adasum`, `Min`, `Max` or `Product`.
        prescale_factor: Multiplies each input.
        postscale_factor: Multiplies the result.
        name: The name of the graph node, by which the ranks match it. Eager calls match by their
            order instead.
        process_set: The ranks that take part.
        ignore_name_scope: Match by only the part of the node's name after its last slash.
    """
    attributes = _read_allreduce(
        choose_op(op, average), prescale_factor, postscale_factor, process_set, ignore_name_scope
    )
    if isinstance(tensor, tf.IndexedSlices):
        _check_for_slices(attributes)
        with on_device(device_sparse):
            return _reduce_slices(tensor, name, attributes)
    with on_device(device_dense):
        return _compressed(compression, [tensor], _reducer("Allreduce", name, attributes))[0]


def grouped_allreduce(
    tensors: Sequence[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Any]:
    """Allreduce several tensors, and return a list of the results.

    Dense tensors of the same type share one op. The other arguments are those of `allreduce`.
    """
    attributes = _read_allreduce(
        choose_op(op, average), prescale_factor, postscale_factor, process_set, ignore_name_scope
    )
    tensors = as_group(tensors)
    dense = [each for each in tensors if not isinstance(each, tf.IndexedSlices)]
    if len(dense) < len(tensors):
        _check_for_slices(attributes)
    with on_device(device_dense):
        results = iter(
            _compressed(compression, dense, _reducer("GroupedAllreduce", name, attributes))
        )
    with on_device(device_sparse):
        return [
            _reduce_slices(each, name and f"{name}_{index}", attributes)
            if isinstance(each, tf.IndexedSlices)
            else next(results)
            for index, each in enumerate(tensors)
        ]


def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Compressor = Compression.none,
    op: int = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> tf.Tensor:
    """Combine `tensor` over all ranks, and return this rank's share of the rows.

    If the rows do not divide evenly, the first ranks get one more. `op` is `Average` or `Sum`. The
    other arguments are those of `allreduce`.
    """
    attributes = _read(op, prescale_factor, postscale_factor, process_set, ignore_name_scope)
    with on_device(device_dense):
        return _compressed(compression, [tensor], _reducer("Reducescatter", name, attributes))[0]


def grouped_reducescatter(
    tensors: Sequence[Any],
    device_dense: str = "",
    compression: Compressor = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[tf.Tensor]:
    """Reducescatter several tensors, and return a list. Tensors of one type share one op."""
    attributes = _read(op, prescale_factor, postscale_factor, process_set, False)
    reduce = _reducer("GroupedReducescatter", None, attributes)
    with on_device(device_dense):
        return _compressed(compression, as_group(tensors), reduce)


def _read(
    op: int, prescale: float, postscale: float, process_set: ProcessSet, ignore_name_scope: bool
) -> dict[str, Any]:
    # For an unknown set, Horovod raises ValueError here rather than an op's error.
    if op == Average:
        id_of(process_set)
    scales = {"prescale_factor": float(prescale), "postscale_factor": float(postscale)}
    return {"reduce_op": op, **scales, **place(process_set, ignore_name_scope)}


def _read_allreduce(
    op: int, prescale: float, postscale: float, process_set: ProcessSet, ignore_name_scope: bool
) -> dict[str, Any]:
    size()  # Raises unless Horovod is initialized.
    attributes = _read(op, prescale, postscale, process_set, ignore_name_scope)
    if op == Adasum:
        check_adasum(process_set, bool(tf.config.get_visible_devices("GPU")))
    return attributes


_Reducer = Callable[[Sequence[Any]], Sequence[tf.Tensor]]


def _reducer(kind: str, name: str | None, attributes: dict[str, Any]) -> _Reducer:
    if kind.endswith("Allreduce") and is_compiling():
        return functools.partial(_reduce_in_xla, kind, name, attributes)
    if kind.startswith("Grouped"):
        return functools.partial(launch_by_type, kind, name, **attributes)
    return lambda tensors: [launch(kind, name, *tensors, **attributes)]


def _reduce_in_xla(
    kind: str, name: str | None, attributes: dict[str, Any], tensors: Sequence[Any]
) -> list[tf.Tensor]:
    converted = list(map(tf.convert_to_tensor, tensors))
    with outside_layers(choose_name(kind, name, tensors), attributes) as (own_name, own_attributes):
        return xla.allreduce(converted, own_name, **own_attributes)


def _compressed(compression: Compressor, tensors: Sequence[Any], reduce: _Reducer) -> list[Any]:
    if not tensors:
        return []
    smaller, contexts = zip(*map(compression.compress, tensors))
    return list(map(compression.decompress, reduce(smaller), contexts))


def _check_for_slices(attributes: dict[str, Any]) -> None:
    if attributes["reduce_op"] not in (Average, Sum):
        raise NotImplementedError(
            "IndexedSlices can be reduced only with op=hvd.Average or op=hvd.Sum; for another op, "
            "pass tf.convert_to_tensor(slices), or sparse_as_dense=True to an optimizer"
        )
    if attributes["prescale_factor"] != 1 or attributes["postscale_factor"] != 1:
        raise NotImplementedError("IndexedSlices take no prescale_factor or postscale_factor")


def _reduce_slices(
    slices: tf.IndexedSlices, name: str | None, attributes: dict[str, Any]
) -> tf.IndexedSlices:
    op = attributes["reduce_op"]
    if op == Average and slices.dtype.is_integer:  # Cast to the type that true division gives.
        floats = tf.cast(slices.values, tf.float32 if slices.dtype.size <= 2 else tf.float64)
        slices = tf.IndexedSlices(floats, slices.indices, slices.dense_shape)
    if is_compiling():  # XLA needs static shapes, but the total number of slices is unknown.
        (dense,) = _reducer("Allreduce", name, attributes)([tf.convert_to_tensor(slices)])
        rows = tf.range(dense.shape[0], dtype=slices.indices.dtype)
        return tf.IndexedSlices(dense, rows, slices.dense_shape)
    where = {key: attributes[key] for key in ("process_set_id", "ignore_name_scope")}
    values = launch("Allgather", name and f"{name}_values", slices.values, **where)
    indices = launch("Allgather", name and f"{name}_indices", slices.indices, **where)
    if op == Average:
        values /= tf.cast(size_op(where["process_set_id"]), values.dtype)
    return tf.IndexedSlices(values, indices, slices.dense_shape)
