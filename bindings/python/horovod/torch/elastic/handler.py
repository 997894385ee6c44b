"""The interface between a TorchState and an object that it updates in place."""

from __future__ import annotations

from typing import Any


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
