"""Compressors, which convert a tensor to a smaller type before it is sent."""

from __future__ import annotations

from typing import Any

import numpy as np

from horovod.common.compression import Compressor, NoneCompressor
from horovod.mxnet.arrays import NDArray

__all__ = ["Compression", "Compressor", "FP16Compressor", "NoneCompressor"]


class FP16Compressor(Compressor):
    """Sends floating-point tensors as float16, and leaves the others alone."""

    @staticmethod
    def compress(tensor: NDArray) -> tuple[NDArray, Any]:
        """Return the tensor as float16 if it is floating-point, and its original type."""
        is_float = np.dtype(tensor.dtype).kind == "f"
        return tensor.astype("float16", copy=False) if is_float else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: NDArray, ctx: Any) -> NDArray:
        """Return the tensor in its original type."""
        return tensor.astype(ctx, copy=False)


class Compression:
    """The built-in compressors: `Compression.none` and `Compression.fp16`."""

    none = NoneCompressor
    fp16 = FP16Compressor
