"""Compressors, which convert a tensor to a smaller type before it is sent."""

from __future__ import annotations

import tensorflow as tf

from horovod.common.compression import Compressor, NoneCompressor

__all__ = ["BF16Compressor", "Compression", "Compressor", "FP16Compressor", "NoneCompressor"]


class _Cast(Compressor):
    @staticmethod
    def decompress(tensor: tf.Tensor, ctx: tf.DType) -> tf.Tensor:
        """Return the tensor in its original type."""
        return tf.cast(tensor, ctx)


class FP16Compressor(_Cast):
    """Sends floating-point tensors as float16, and leaves the others alone."""

    @staticmethod
    def compress(tensor: tf.Tensor) -> tuple[tf.Tensor, tf.DType]:
        """Return the tensor as float16 if it is floating-point, and its original type."""
        return _narrow(tensor, tf.float16)


class BF16Compressor(_Cast):
    """Sends floating-point tensors as bfloat16, which has the range of float32."""

    @staticmethod
    def compress(tensor: tf.Tensor) -> tuple[tf.Tensor, tf.DType]:
        """Return the tensor as bfloat16 if it is floating-point, and its original type."""
        return _narrow(tensor, tf.bfloat16)


class Compression:
    """The built-in compressors: `Compression.none`, `Compression.fp16` and `Compression.bf16`."""

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor


def _narrow(tensor: tf.Tensor, dtype: tf.DType) -> tuple[tf.Tensor, tf.DType]:
    own = tf.as_dtype(tensor.dtype)
    return tf.cast(tensor, dtype) if own.is_floating else tensor, own
