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
from horovod.torch.state_transfer import References, broadcast_state, copy_state


class StateHandler:
    """Saves, restores and synchronizes one object, `value`, in place.

    To support another type, define a subclass and register it with `set_handler_registry`.
    """

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        """Take a snapshot."""
        raise NotImplementedError(f"{type(self).__name__} must define save")

    def restore(self) -> None:
        """Roll back to the snapshot."""
        raise NotImplementedError(f"{type(self).__name__} must define restore")

    def sync(self) -> None:
        """Copy rank 0's contents into the object on every rank, without changing the snapshot."""
        raise NotImplementedError(f"{type(self).__name__} must define sync")

    def set_value(self, value: Any) -> None:
        """Handle another object from now on, and save it."""
        self.value = value
        self.save()

    def _export(self, references: References) -> dict[str, Any]:
        """Return the attributes that hold the snapshot. They do not change afterwards."""
        # Our own `_snapshot` is only ever replaced. A subclass may update its attributes in place.
        is_ours = type(self).save is StateDictHandler.save
        return {
            name: each if is_ours and name == "_snapshot" else copy_state(each, references)
            for name, each in vars(self).items()
            if name != "value"
        }

    def _import(self, attributes: dict[str, Any]) -> None:
        """Load a result of `_export` into the object."""
        vars(self).update(attributes)
        self.restore()


class StateDictHandler(StateHandler):
    """Handles any object with `state_dict` and `load_state_dict`, such as a scheduler."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._snapshot = copy_state(self._read())

    def save(self) -> None:
        """Copy the state dict."""
        self._snapshot = copy_state(self._read())

    def restore(self) -> None:
        """Load the snapshot."""
        # Load a copy, since an optimizer keeps the tensors that it is given, and updates them.
        self._load(copy_state(self._snapshot))

    def sync(self) -> None:
        """Load rank 0's state dict."""
        broadcast_state(self._read, self._load, 0, "broadcast_state_dict")

    def _read(self) -> Any:
        return self.value.state_dict()

    def _load(self, state: Any) -> None:
        self.value.load_state_dict(state)


class ModelStateHandler(StateDictHandler):
    """Handles a module's parameters and buffers."""

    def sync(self) -> None:
        """Load rank 0's state dict. Its tensors are received in place."""
        broadcast_module(self.value, root_rank=0)

    def _load(self, state: Any) -> None:
        load_module(self.value, state)


class OptimizerStateHandler(StateDictHandler):
    """Handles an optimizer's state and options."""

    def sync(self) -> None:
        """Load rank 0's state dict. Its tensors are received in place."""
        share_optimizer_state(self.value, root_rank=0)

    def _read(self) -> Any:
        return read_optimizer(self.value)

    def _load(self, state: Any) -> None:
        for optimizer, raw in zip(optimizers_in(self.value), state.raw):
            # Drop groups that are newer than the snapshot. The script will add them again.
            del optimizer.param_groups[len(raw.options) :]
        load_optimizer(self.value, state)


class SamplerStateHandler(StateDictHandler):
    """Handles an ElasticSampler's progress."""
