"""The handlers through which a TorchState updates objects in place."""

from __future__ import annotations

from typing import Any

from horovod.torch.model_state import broadcast_module, load_module
from horovod.torch.optimizer_state import (
    load_optimizer,
    optimizers_in,
    read_optimizer,
    share_optimizer_state,
)
from horovod.torch.state_transfer import broadcast_state, copy_state


class StateHandler:
    """Saves, restores and syncs one object, `value`, which stays the same object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        """Take a snapshot."""
        raise NotImplementedError(f"{type(self).__name__} must define save")

    def restore(self) -> None:
        """Go back to the snapshot."""
        raise NotImplementedError(f"{type(self).__name__} must define restore")

    def sync(self) -> None:
        """Give the object on every rank the contents of rank 0's, and leave the snapshot alone."""
        raise NotImplementedError(f"{type(self).__name__} must define sync")

    def set_value(self, value: Any) -> None:
        """Handle another object from now on, and save it."""
        self.value = value
        self.save()


class StateDictHandler(StateHandler):
    """For anything with `state_dict` and `load_state_dict`, such as a scheduler or a GradScaler."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._snapshot = copy_state(self._read())

    def save(self) -> None:
        """Copy the state dict."""
        self._snapshot = copy_state(self._read())

    def restore(self) -> None:
        """Load the snapshot."""
        # A copy, since an optimizer adopts the tensors that it is given, and then updates them.
        self._load(copy_state(self._snapshot))

    def sync(self) -> None:
        """Load rank 0's state dict."""
        broadcast_state(self._read, self._load, 0, "broadcast_state_dict")

    def _read(self) -> Any:
        return self.value.state_dict()

    def _load(self, state: Any) -> None:
        self.value.load_state_dict(state)


class ModelStateHandler(StateDictHandler):
    """For a module's parameters and buffers."""

    def sync(self) -> None:
        """Load rank 0's state dict, whose tensors arrive in place."""
        broadcast_module(self.value, root_rank=0)

    def _load(self, state: Any) -> None:
        load_module(self.value, state)


class OptimizerStateHandler(StateDictHandler):
    """For an optimizer's state and options."""

    def sync(self) -> None:
        """Load rank 0's state dict, whose tensors arrive in place."""
        share_optimizer_state(self.value, root_rank=0)

    def _read(self) -> Any:
        return read_optimizer(self.value)

    def _load(self, state: Any) -> None:
        for optimizer, slots in zip(optimizers_in(self.value), state.slots):
            del optimizer.param_groups[len(slots.options) :]  # The script will add them again.
        load_optimizer(self.value, state)


class SamplerStateHandler(StateDictHandler):
    """For an ElasticSampler's progress."""
