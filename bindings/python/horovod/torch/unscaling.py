"""Lets an optimizer act before GradScaler looks at its gradients for an overflow."""

from __future__ import annotations

import sys
from typing import Any

from torch.optim import Optimizer

from horovod.torch.compiling import is_tracing


class UnscalingAware(Optimizer):
    """A rank that saw an overflow alone would skip its step, and leave the others waiting."""

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """As in the base class."""
        # This read is all that GradScaler tells an optimizer.
        if not is_tracing() and sys._getframe(1).f_code.co_name == "_unscale_grads_":
            return self._groups_to_unscale()
        # The compiler of PyTorch 2.11 takes a plain subscript for a read of this very property.
        groups: list[dict[str, Any]] = dict.__getitem__(self.__dict__, "param_groups")
        return groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.__dict__["param_groups"] = groups

    def _groups_to_unscale(self) -> list[dict[str, Any]]:
        """Return groups whose gradients have an overflow on all ranks, or on none."""
        raise NotImplementedError
