"""What `compression=` takes. Each framework's module adds the compressors that cast."""

from __future__ import annotations

from typing import Any, Protocol, TypeVar

_Tensor = TypeVar("_Tensor")


class Compressor(Protocol):
    """Shrinks a tensor for its trip between ranks. Any object with these two methods will do."""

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
