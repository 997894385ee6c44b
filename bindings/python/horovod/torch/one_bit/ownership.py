"""Says which rank averages which blocks of a parameter.

They are dealt out in turn, starting at the parameter's index. So the shares are even, and do not
depend on which other parameters take part in a step.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from horovod.torch.one_bit.kernels import BLOCK, blocks_in


class Place(NamedTuple):
    """A rank's position among the members of the optimizer's process set."""

    position: int
    members: int

    def blocks(self, index: int, count: int) -> range:
        """Return its blocks of the parameter at `index`, which has `count` elements."""
        return range((self.position - index) % self.members, blocks_in(count), self.members)

    def length(self, index: int, count: int) -> int:
        """Return how many elements those hold."""
        blocks = self.blocks(index, count)
        return (len(blocks) - 1) * BLOCK + min(BLOCK, count - blocks[-1] * BLOCK) if blocks else 0

    def elements(self, index: int, count: int) -> Tensor:
        """Return where in the parameter those elements are."""
        starts = as_indices(self.blocks(index, count)) * BLOCK
        return (starts[:, None] + as_indices(range(BLOCK))).view(-1)[: self.length(index, count)]


def as_indices(numbers: range) -> Tensor:
    """Return the numbers as a tensor."""
    return torch.arange(len(numbers), device="cpu") * numbers.step + numbers.start
