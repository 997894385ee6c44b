"""Compressors, which convert an array of NumPy or JAX to a smaller type before it is sent."""

from __future__ import annotations

import importlib
from typing import Any

from horovod.common.compression import NoneCompressor


class _Cast:
    """Sends floating-point arrays in another type, and leaves the others alone."""

    def __init__(self, module: str, dtype: str) -> None:
        self._module, self._dtype = module, dtype

    def compress(self, tensor: Any) -> tuple[Any, Any]:
        if not tensor.dtype.name.startswith(("float", "bfloat")):
            return tensor, None
        dtype = getattr(importlib.import_module(self._module), self._dtype)
        return tensor.astype(dtype), tensor.dtype

    def decompress(self, tensor: Any, ctx: Any) -> Any:
        return tensor if ctx is None else tensor.astype(ctx)


class Compression:
    """The built-in compressors: `none`, `fp16`, and `bf16`, which needs the package ml_dtypes."""

    none = NoneCompressor
    fp16 = _Cast("numpy", "float16")
    bf16 = _Cast("ml_dtypes", "bfloat16")
