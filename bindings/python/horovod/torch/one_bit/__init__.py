"""Optimizers that send about one bit for each weight, after a warm-up."""

from horovod.torch.one_bit.adam import OneBitAdam
from horovod.torch.one_bit.lamb import OneBitLamb

__all__ = ["OneBitAdam", "OneBitLamb"]
