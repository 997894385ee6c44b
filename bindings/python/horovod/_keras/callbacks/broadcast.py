"""Starts all ranks from the same model."""

from __future__ import annotations

import warnings
from typing import Any

from horovod._keras import model_state
from horovod._keras.backends import backend
from horovod._keras.callbacks.base import Callback, Logs
from horovod._keras.layers import read_variables
from horovod._keras.library import PACKAGES
from horovod._keras.optimizer import anatomy
from horovod._keras.optimizer.mixin import distribution_of
from horovod.common.agreement import on_any_rank
from horovod.common.layout import size


class BroadcastGlobalVariablesCallback(Callback):
    """Gives all ranks the root's weights and optimizer state, around the first batch that it sees.

    It broadcasts before that batch, so that all gradients are those of one model, and again after
    it, for the variables that only a step creates or restores.

    Args:
        root_rank: The rank whose values count.
        device: Has no effect.
        local_variables: One variable or several that stay as they are, with their slots.

    Attributes:
        broadcast_done: Whether it has finished. Set it to False to have it act again.
    """

    def __init__(self, root_rank: int, device: str = "", local_variables: Any = None) -> None:
        super().__init__()
        self.root_rank = root_rank
        self.device = device
        self.broadcast_done = False
        self._local = read_variables(local_variables)
        self._has_started_alike = False

    def register_local_var(self, var: Any) -> None:
        """Add a variable to `local_variables`."""
        self._local += read_variables([var])

    def on_batch_begin(self, batch: int, logs: Logs = None) -> None:
        """Broadcast what exists already."""
        if self.broadcast_done:
            return
        model, optimizers = self.model, self._optimizers()
        self._warn_unless_distributed(optimizers)
        is_unbuilt = not model.built or not model.weights
        lacks_weights, *have_slots = on_any_rank(
            "keras.built", is_unbuilt, *map(anatomy.is_built, optimizers)
        )
        self._has_started_alike = not lacks_weights
        if lacks_weights:
            return
        for optimizer, is_needed in zip(optimizers, have_slots):
            if is_needed and not anatomy.is_built(optimizer):  # Another rank has loaded a model.
                anatomy.build(optimizer, model.trainable_variables)
        self._broadcast(model.weights, self._local)

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        """Broadcast everything."""
        if self.broadcast_done:
            return
        local = list(self._local)
        if (
            self._has_started_alike
        ):  # What the optimizer does not reduce has gone its own way since.
            local += model_state.local_variables_of(self._optimizers())
        self._broadcast(backend.global_variables() or self.model.weights, local)
        self.broadcast_done = True

    def _optimizers(self) -> list[Any]:
        return model_state.optimizers_in(getattr(self.model, "optimizer", None))

    def _broadcast(self, variables: list[Any], local: list[Any]) -> None:
        backend.fetch_variables(self.model)
        shared = model_state.shared_variables(variables, self._optimizers(), local)
        model_state.broadcast_variables(shared, self.root_rank)

    def _warn_unless_distributed(self, optimizers: list[Any]) -> None:
        # A step of the user's own may reduce in another way, as with a distributed tape.
        step = getattr(self.model, "train_step", None)
        is_standard = str(getattr(step, "__module__", "")).partition(".")[0] in PACKAGES
        parts = [part for each in optimizers for part in (each, *getattr(each, "optimizers", ()))]
        if is_standard and parts and size() > 1 and not any(map(distribution_of, parts)):
            warnings.warn(
                "The model's optimizer is not distributed, so each rank trains a model of its own. "
                "Compile with hvd.DistributedOptimizer(optimizer), or load with hvd.load_model.",
                RuntimeWarning,
                stacklevel=2,
            )
