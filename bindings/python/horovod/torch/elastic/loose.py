"""The parameters that a state's optimizers update, but that belong to none of its modules.

An example is a learned temperature. No state dict holds its value.
"""

from __future__ import annotations

from typing import Any, Hashable

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from horovod.common.objects import broadcast_object
from horovod.torch.state_transfer import References, broadcast_tensors, is_dense


class LooseParameters:
    """A snapshot of their values."""

    def __init__(self, references: References) -> None:
        """`references` has the parts of the state's objects, from `add_parts`."""
        self._pairs = [(each, each.detach().clone()) for each in _find(references).values()]

    @torch.no_grad()
    def restore(self) -> None:
        """Roll them back to the snapshot."""
        for parameter, value in self._pairs:
            parameter.copy_(value)

    def export(self, references: References) -> dict[Hashable, Tensor]:
        """Return the snapshot, by the parameters' names in `references`."""
        named = ((references.name_of(parameter), value) for parameter, value in self._pairs)
        return {name: value for name, value in named if name is not None}

    @staticmethod
    @torch.no_grad()
    def load(exported: dict[Hashable, Tensor], references: References) -> None:
        """Write a result of `export` into the parameters."""
        parameters: dict[Hashable, Any] = references.objects
        for name, value in exported.items():
            parameters[name].copy_(value)

    @staticmethod
    def sync(references: References, name: str) -> None:
        """Give those of rank 0 their values there."""
        parameters: dict[Hashable, Any] = references.objects
        keys = broadcast_object(list(_find(references)), name=name)
        broadcast_tensors(((f"{name}.{key}", parameters[key].detach()) for key in keys), 0)


def _find(references: References) -> dict[Hashable, Tensor]:
    # Modules are added first, and name their parts. An optimizer numbers its parts.
    return {
        name: each
        for name, each in references.objects.items()
        if isinstance(each, Tensor) and isinstance(name, tuple) and isinstance(name[1], int)
        if name[0] != "local" and references.name_of(each) == name
        if is_dense(each) and not is_lazy(each)
    }
