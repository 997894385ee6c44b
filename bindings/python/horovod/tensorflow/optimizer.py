"""Makes an optimizer of TensorFlow 1 or of Keras step with the gradients of all ranks."""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow as tf

from horovod.common.gradient_options import check_passes, read_groups
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.common.reduce_ops import Adasum, Average, check_adasum
from horovod.tensorflow.accumulation import Accumulator
from horovod.tensorflow.compression import Compression, Compressor
from horovod.tensorflow.gradients import GradientReducer
from horovod.tensorflow.v1_optimizer import AdasumWrapper, Wrapper
from horovod.tensorflow.variables import is_variable


def DistributedOptimizer(  # noqa: N802
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: int | Sequence[Sequence[Any]] | None = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Return an optimizer like `optimizer` that first reduces the gradients over all ranks.

    Args:
        optimizer: A `tf.compat.v1.train.Optimizer`, or one of Keras.
        name: Of the result and its ops. By default "Distributed" and the name of the class.
        use_locking: Has no effect; the wrapped optimizer does the updates.
        device_dense: Where to place the reductions of dense gradients.
        device_sparse: Where to place those of `IndexedSlices`.
        compression: Applied to each dense gradient for the reduction.
        sparse_as_dense: Turn `IndexedSlices` into dense tensors first.
        backward_passes_per_step: How many gradients are summed locally before one is applied.
        op: How the ranks' gradients are combined. With `Adasum` each rank steps with its own, and
            the changes of the weights are combined; that takes an optimizer of TensorFlow 1.
        gradient_predivide_factor: Gradients are divided by this before `Average` sums them, and
            multiplied by it afterwards.
        average_aggregated_gradients: Divide those local sums by `backward_passes_per_step`.
        num_groups: Deprecated form of `groups`.
        groups: Lists of variables whose gradients wait for each other and set out together, or
            the number of such lists to cut the variables into. It does not change the results.
        process_set: The ranks that take part. On the others, the optimizer steps alone.
        scale_local_gradients: Divide the gradients of `register_local_var`'s variables by the size.
    """
    check_passes(backward_passes_per_step)
    is_v1 = isinstance(optimizer, tf.compat.v1.train.Optimizer)
    if op == Adasum and (average_aggregated_gradients or not is_v1):
        raise ValueError(
            "op=hvd.Adasum needs a tf.compat.v1.train.Optimizer, and takes no "
            "average_aggregated_gradients"
        )
    options: dict[str, Any] = {
        "device_dense": device_dense,
        "device_sparse": device_sparse,
        "compression": compression,
        "sparse_as_dense": sparse_as_dense,
        "op": op,
        "gradient_predivide_factor": gradient_predivide_factor,
        "groups": read_groups(groups, num_groups, is_variable, lambda each: each.name),
        "process_set": process_set,
        "scale_local_gradients": scale_local_gradients,
    }
    if not is_v1:
        from horovod._keras.optimizer import distribute

        return distribute(
            optimizer,
            name=name,
            backward_passes_per_step=backward_passes_per_step,
            average_aggregated_gradients=average_aggregated_gradients,
            **options,
        )

    if isinstance(optimizer, Wrapper):
        raise ValueError("This optimizer is distributed already; wrap it only once")
    name = name or f"Distributed{'Delta' if op == Adasum else ''}{type(optimizer).__name__}"
    reducer = GradientReducer(name, **options)
    accumulator = None
    if backward_passes_per_step > 1:
        if tf.executing_eagerly():
            raise ValueError(
                "With a tf.compat.v1 optimizer, backward_passes_per_step works only in a graph; "
                "in eager mode use a Keras optimizer"
            )
        accumulator = Accumulator(
            backward_passes_per_step,
            None if op == Adasum else reducer,
            average_aggregated_gradients,
            sparse_as_dense,
        )
    common = optimizer, name, use_locking, reducer, accumulator
    if op != Adasum:
        return Wrapper(*common)
    check_adasum(process_set, bool(tf.config.get_visible_devices("GPU")))
    return AdasumWrapper(*common, compression=compression, device=device_dense)
