"""The "hvd" backend of torch.distributed. `_roundel_torch` imports it for the first group."""

from _roundel_torch import NAME, register

__all__ = ["NAME", "register"]
