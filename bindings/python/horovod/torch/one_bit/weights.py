"""The float32 weights that a step updates: the parameter itself, or its master copy."""

from __future__ import annotations

import contextlib
from typing import Any, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from horovod.torch.one_bit import kernels
from horovod.torch.overlap import find_overlap

MASTER = "master_weights"  # The key in the state of a 16-bit parameter.

# Lets autograd notice a write that bypassed it. PyTorch 1.13 lacks it.
_mark_changed = getattr(torch.autograd.graph, "increment_version", lambda tensor: None)


def check_separate(parameters: Iterable[Tensor]) -> None:
    """Raise ValueError if one weight would get two master copies, which undo each other's steps."""
    shape = find_overlap(each for each in parameters if each.dtype is not torch.float32)
    if shape is not None:
        raise ValueError(
            f"A 16-bit parameter of shape {shape} shares memory with another, so a 1-bit optimizer "
            "cannot keep a master copy of it. Tie weights by using one Parameter in both places"
        )


def read_weights(parameter: Tensor, state: Mapping[str, Any]) -> Tensor:
    """Return the weights as a flat float32 CPU tensor."""
    present = kernels.as_floats(parameter)
    if parameter.dtype is torch.float32 or MASTER not in state:
        return present
    # The script may have loaded, broadcast or clamped the weights since the last step.
    master = state[MASTER].cpu()
    return torch.where(master.to(parameter.dtype) == present, master, present)


@contextlib.contextmanager
def updating_weights(parameter: Tensor, state: dict[str, Any]) -> Iterator[Tensor]:
    """Yield the weights for an in-place update, and then store them in the parameter."""
    weights = read_weights(parameter, state)
    yield weights
    if parameter.dtype is torch.float32:
        state.pop(MASTER, None)  # The state may be from a run in 16 bits.
    else:
        state[MASTER] = weights
    if parameter.is_cpu and weights.data_ptr() == parameter.data_ptr():
        _mark_changed(parameter)
    else:
        parameter.copy_(weights.view(parameter.shape).to(parameter.dtype))
