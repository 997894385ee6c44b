"""The callback that starts all ranks from the same model."""

from __future__ import annotations

import warnings
from typing import Any

from horovod._keras import model_state
from horovod._keras.backends import backend
from horovod._keras.callbacks.base import Callback, Logs
from horovod._keras.layers import read_variables
from horovod._keras.optimizer.mixin import distribution_of
from horovod.common.agreement import on_any_rank
from horovod.common.exceptions import PermanentHorovodInternalError
from horovod.common.layout import size


class BroadcastGlobalVariablesCallback(Callback):
    """Broadcasts the root's model and optimizer state at the start of training.

    It broadcasts before the first batch, so that all gradients are those of one model. It
    broadcasts again after that batch, for the variables that only a step creates or restores.

    Args:
        root_rank: The rank that sends its values.
        device: Has no effect.
        local_variables: A variable, or a list of them, that stays unchanged, along with its slots.

    Attributes:
        broadcast_done: Whether it has finished. Set it to False to broadcast again.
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
        """Before the first batch, broadcast the variables that exist already."""
        if self.broadcast_done:
            return
        self._warn_unless_distributed(model_state.optimizers_of(self.model))
        (is_unbuilt,) = on_any_rank("keras.built", not self.model.built)
        try:
            model_state.broadcast_model(self.model, self.root_rank, self._local)
            self._has_started_alike = bool(model_state.weights_of(self.model))
        except PermanentHorovodInternalError:
            # If a model is unbuilt, the first batch may still create the missing variables.
            if not is_unbuilt:
                raise
            self._has_started_alike = False

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        """After the first batch, broadcast all variables."""
        if self.broadcast_done:
            return
        local = list(self._local)
        # Keep the variables that the optimizers do not reduce. They have been trained since the
        # first broadcast.
        if self._has_started_alike:
            local += model_state.local_variables_of(model_state.optimizers_of(self.model))
        more = backend.global_variables() or ()
        model_state.broadcast_model(self.model, self.root_rank, local, variables=more)
        self.broadcast_done = True

    def _warn_unless_distributed(self, optimizers: list[Any]) -> None:
        is_standard = not model_state.has_own_step(self.model)
        if is_standard and optimizers and size() > 1 and not any(map(distribution_of, optimizers)):
            warnings.warn(
                "The model's optimizer is not distributed, so each rank trains a model of its own. "
                "Compile with hvd.DistributedOptimizer(optimizer), or load with hvd.load_model.",
                RuntimeWarning,
                stacklevel=2,
            )
