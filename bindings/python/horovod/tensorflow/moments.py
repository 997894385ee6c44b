"""The statistics for batch normalization over all ranks, on TensorFlow."""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow as tf
from tensorflow.python.saved_model.save_context import in_save_context

from horovod.common.reduce_ops import Sum
from horovod.tensorflow.reductions import allreduce


def is_left_to_keras() -> bool:
    """Return whether to leave the layer to Keras: under a strategy, or while saving a model."""
    return bool(tf.distribute.has_strategy() or in_save_context())


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def of_all_ranks(
    inputs: Any, axes: Sequence[int], keep_dims: bool, mask: Any = None
) -> tuple[Any, Any]:
    """Return the mean and the variance of all ranks' inputs together, from one allreduce."""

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

    # Sums of squares lose a small variance beside a large mean. So sum around this rank's own mean,
    # and shift only the few totals to zero, in float64.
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
    count, first, second = tf.unstack(allreduce(tf.stack(own), op=Sum, name="moments"), 3)
    mean = tf.math.divide_no_nan(first, count)
    variance = tf.maximum(tf.math.divide_no_nan(second, count) - tf.square(mean), 0)
    if not keep_dims:
        mean, variance = tf.squeeze(mean, axes), tf.squeeze(variance, axes)
    return tf.cast(mean, inputs.dtype), tf.cast(variance, inputs.dtype)
