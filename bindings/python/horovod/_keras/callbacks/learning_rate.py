"""Callbacks that set the learning rate."""

from __future__ import annotations

import math
from typing import Any, Callable

import numpy as np

from horovod._keras.backends import backend
from horovod._keras.callbacks.base import Callback, Logs
from horovod._keras.callbacks.consistency import LONGEST_EPOCH
from horovod._keras.layers import is_variable
from horovod._keras.library import keras_of
from horovod._keras.optimizer import internals
from horovod.common.layout import rank, size


class LearningRateScheduleCallback(Callback):
    """Sets the learning rate to `initial_lr * multiplier(epoch)`, within a range of epochs.

    Args:
        initial_lr: The rate that the multiplier applies to.
        multiplier: A function of the epoch. A number m means `m ** (epoch - start_epoch)`.
        start_epoch: The first epoch in which the rate is set.
        end_epoch: The first epoch in which it is no longer set. None means no end.
        staircase: Set the rate once per epoch. If False, set it for each batch, with fractional
            epochs.
        momentum_correction: Scale the optimizer's momentum along with each change of the rate.
        steps_per_epoch: Needed without `staircase`, if `fit` does not know it.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: float = 0,
        end_epoch: float | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise ValueError(
                "initial_lr is required: it is the rate that the multiplier applies to"
            )
        self.initial_lr = initial_lr
        self.multiplier: Callable[[float], float] = (
            multiplier if callable(multiplier) else lambda at: multiplier ** (at - start_epoch)
        )
        self.start_epoch = start_epoch
        self.end_epoch = end_epoch
        self.staircase = staircase
        self.momentum_correction = momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self.current_epoch = 0
        self._steps = 1
        self._usual_momentum: tuple[list[Any], list[Any]] | None = None
        self._supports_tf_logs = False  # It adds to the logs that other callbacks get.

    def on_train_begin(self, logs: Logs = None) -> None:
        """Find the length of an epoch."""
        self._restore_momentum()  # The last batch may have failed.
        if not self.staircase:
            self._steps = self.steps_per_epoch or self._infer_steps()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        """Record the epoch, and the longest rank's length, so that all ranks set the same rates."""
        self.current_epoch = epoch
        self._steps = self.steps_per_epoch or (self.params or {}).get(LONGEST_EPOCH, self._steps)

    def on_batch_begin(self, batch: int, logs: Logs = None) -> None:
        """Set the rate."""
        if self._is_active() and (batch == 0 or not self.staircase):
            self._set_rate(self.initial_lr * self.multiplier(self._position(batch)))

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        """Undo the momentum correction."""
        self._restore_momentum()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        """Log the rate as "lr"."""
        if logs is not None:
            logs["lr"] = self._rate()

    def _is_active(self) -> bool:
        end = math.inf if self.end_epoch is None else self.end_epoch
        return self.start_epoch <= self.current_epoch < end

    def _position(self, batch: int) -> float:
        return self.current_epoch if self.staircase else self.current_epoch + batch / self._steps

    def _infer_steps(self) -> int:
        params = self.params or {}
        if params.get("steps"):
            return int(params["steps"])
        if params.get("samples") and params.get("batch_size"):
            return math.ceil(int(params["samples"]) / int(params["batch_size"]))
        raise ValueError(
            f"The length of an epoch is unknown; pass steps_per_epoch to {type(self).__name__}"
        )

    def _optimizer(self) -> Any:
        backend.fetch_variables(self.model)
        return internals.innermost(self.model.optimizer)

    def _rate_variable(self) -> Any:
        optimizer = self._optimizer()
        is_legacy = internals.is_legacy(optimizer)
        variable = optimizer.learning_rate if is_legacy else optimizer._learning_rate
        if not is_variable(variable):
            raise ValueError(
                f"{type(self).__name__} cannot set a learning rate that is a schedule or a "
                "function; give the optimizer a number"
            )
        return variable

    def _rate(self) -> float:
        return float(backend.read([self._rate_variable()])[0])

    def _set_rate(self, rate: float) -> None:
        variable = self._rate_variable()
        (before,) = backend.read([variable])
        after = np.asarray(rate, before.dtype)
        if after != before:
            backend.write([variable], [after])
            if self.momentum_correction and before != 0:
                self._correct_momentum(float(after) / float(before))

    def _correct_momentum(self, factor: float) -> None:
        optimizer = self._optimizer()
        momentum = getattr(optimizer, "momentum", None)
        if is_variable(momentum):
            self._restore_momentum()
            (usual,) = backend.read([momentum])
            self._usual_momentum = [momentum], [usual]
            backend.write([momentum], [np.asarray(usual * factor, usual.dtype)])
            return
        # A plain number is a constant of the compiled step. Scaling the velocities has the same
        # effect.
        classes = keras_of(optimizer).optimizers
        if momentum and isinstance(optimizer, (classes.SGD, classes.RMSprop)):
            velocities = getattr(optimizer, "momentums", None) or getattr(
                optimizer, "_momentums", ()
            )
            for velocity in filter(is_variable, velocities):
                velocity.assign(velocity * factor)

    def _restore_momentum(self) -> None:
        if self._usual_momentum is not None:
            backend.write(*self._usual_momentum)
            self._usual_momentum = None


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the learning rate, batch by batch, from `initial_lr / size()` to `initial_lr`.

    Args:
        initial_lr: The final rate, already scaled for the number of ranks.
        warmup_epochs: The length of the warm-up, in epochs.
        momentum_correction: Scale the optimizer's momentum along with each change of the rate.
        steps_per_epoch: Needed if `fit` does not know it.
        verbose: Have rank 0 print a line at the end of the warm-up.
    """

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            return (1 + min(epoch / warmup_epochs, 1) * (size() - 1)) / size()

        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        """End the warm-up, after its last epoch."""
        if epoch + 1 == math.ceil(self.end_epoch or 0):
            # With `steps_per_execution`, the last batch may get no callback of its own.
            self._set_rate(self.initial_lr)
            self._restore_momentum()
            if self.verbose and rank() == 0:
                rate = self._rate()
                print(f"\nEpoch {epoch + 1}: the warm-up has ended at the learning rate {rate:g}.")
        super().on_epoch_end(epoch, logs)

    def _position(self, batch: int) -> float:
        return self.current_epoch + (batch + 1) / self._steps
