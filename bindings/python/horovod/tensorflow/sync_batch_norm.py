"""Batch normalization by the statistics of all ranks' batches."""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow as tf

import horovod.tensorflow as hvd
from horovod._keras.library import is_keras_3, keras
from horovod.common.life_cycle import is_elastic


@keras.saving.register_keras_serializable("horovod")
class SyncBatchNormalization(keras.layers.BatchNormalization):  # type: ignore[misc]
    """Normalizes as Keras's layer would on one batch made of those of all ranks.

    In training, its forward and backward passes are collective. The batches may differ in size,
    and may be empty.

    Args:
        fused: Must be False.
        **kwargs: As for `BatchNormalization`.
    """

    def __init__(self, fused: bool | None = False, **kwargs: Any) -> None:
        if fused or fused is None:
            raise ValueError("SyncBatchNormalization has no fused form; pass fused=False")
        super().__init__(**kwargs, **({} if is_keras_3(keras) else {"fused": False}))

    if is_keras_3(keras):

        def _moments(self, inputs: Any, mask: Any) -> Any:
            if _is_alone():
                return super()._moments(inputs, mask)
            return _moments_of_all_ranks(inputs, self._reduction_axes, False, mask)

    else:

        def _moments(  # type: ignore[misc]
            self, inputs: Any, reduction_axes: Sequence[int], keep_dims: bool, mask: Any = None
        ) -> Any:
            if _is_alone():
                return super()._moments(inputs, reduction_axes, keep_dims, mask=mask)
            return _moments_of_all_ranks(inputs, reduction_axes, keep_dims, mask)


def _is_alone() -> bool:
    return not is_elastic() and hvd.size() == 1


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def _moments_of_all_ranks(
    inputs: Any, axes: Sequence[int], keep_dims: bool, mask: Any
) -> tuple[Any, Any]:
    def total(values: Any) -> Any:
        return tf.reduce_sum(values, axes, keepdims=True)

    def masked(values: Any) -> Any:
        return values if mask is None else tf.where(is_kept, values, tf.zeros_like(values))

    values = inputs if inputs.dtype == tf.float64 else tf.cast(inputs, tf.float32)
    if mask is None:
        elements = tf.reduce_prod(tf.gather(tf.shape(values, tf.int64), list(axes)))
    else:
        is_kept = tf.broadcast_to(tf.cast(mask, tf.bool)[..., None], tf.shape(values))
        elements = total(tf.cast(is_kept, tf.int64))

    # Sums of squares lose a small variance beside a large mean. So the large tensor is summed
    # around this rank's own mean, and only the few totals are moved to zero, in float64.
    own_mean = tf.math.divide_no_nan(total(masked(values)), tf.cast(elements, values.dtype))
    center = tf.stop_gradient(own_mean)
    offsets = masked(values - center)
    count, center, first, second = (
        tf.cast(each, tf.float64)
        for each in (elements, center, total(offsets), total(tf.square(offsets)))
    )
    own = [
        count + tf.zeros_like(first),
        first + count * center,
        second + center * (2 * first + count * center),
    ]
    count, first, second = tf.unstack(hvd.allreduce(tf.stack(own), op=hvd.Sum, name="moments"), 3)
    mean = tf.math.divide_no_nan(first, count)
    variance = tf.maximum(tf.math.divide_no_nan(second, count) - tf.square(mean), 0)
    if not keep_dims:
        mean, variance = tf.squeeze(mean, axes), tf.squeeze(variance, axes)
    return tf.cast(mean, inputs.dtype), tf.cast(variance, inputs.dtype)
