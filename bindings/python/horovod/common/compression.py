"""The interface of the `compression=` argument. Each framework adds its 16-bit compressors."""

from __future__ import annotations

from typing import Any, Protocol, TypeVar

_Tensor = TypeVar("_Tensor")


class Compressor(Protocol):
    """Compresses a tensor before it is sent. Any object with these two methods can be used."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        """Return the tensor to reduce, and a context for `decompress`."""

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        """Return the reduced tensor in its original form."""


class NoneCompressor(Compressor):
    """Leaves tensors as they are."""

    @staticmethod
    def compress(tensor: _Tensor) -> tuple[_Tensor, None]:
        """Return the tensor itself."""
        return tensor, None

    @staticmethod
    def decompress(tensor: _Tensor, ctx: None) -> _Tensor:
        """Return the tensor itself."""
        return tensor
