"""What an optimizer keeps about each parameter."""

from __future__ import annotations

from typing import Sequence

from torch import Tensor

from horovod.torch.gradients.hooks import GradientHook
from horovod.torch.streams import Origin


class Entry:
    """It is one record, and not a table for each field, because hashing a tensor is slow."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self.name = ""
        self.hook: GradientHook | None = None
        self.group: Sequence[Entry] = ()
        # Whether the optimizer has the parameter now, and whether it was the last to use it.
        self.is_covered = False
        self.is_owned = False
        # The form of the gradient when last seen, for rounds in which no rank has one.
        self.sparse_dims = 0
        # These are for the current round.
        self.passes = 0
        self.is_complete = False
        self.origin: Origin | None = None

    def is_due(self) -> bool:
        """Return whether this rank wants the gradient reduced."""
        return self.is_complete or self.passes > 0 or self.parameter.requires_grad
