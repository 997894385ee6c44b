"""Callbacks that act on the metrics of an epoch."""

from __future__ import annotations

from typing import Any

import numpy as np

from horovod._keras.backends import backend
from horovod._keras.callbacks.base import Callback, Logs
from horovod._keras.layers import is_variable
from horovod._keras.library import keras
from horovod.common.objects import allgather_object


class MetricAverageCallback(Callback):
    """Replaces each metric of an epoch by its mean over the ranks, for all callbacks of `fit`.

    For the metrics that Keras keeps, each rank is weighted by its number of samples. For other
    logged values, all ranks have equal weight.

    Args:
        device: Has no effect.
    """

    def __init__(self, device: str = "") -> None:
        super().__init__()
        self.device = device
        self._supports_tf_logs = False  # It must modify the same dict that the other callbacks get.
        self._training_samples: dict[str, float] | None = None

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        """Forget the sample counts of the previous epoch."""
        self._training_samples = None

    def on_test_begin(self, logs: Logs = None) -> None:
        """Count the training samples, before validation resets the metrics."""
        if self._training_samples is None:
            self._training_samples = _count_samples(self.model)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        """Average the logs in place. Values that are not numbers are left unchanged."""
        keys = self.average(logs)
        for rank, theirs in enumerate(keys):
            if theirs != keys[0]:
                raise ValueError(
                    f"Every rank must log the same metrics, but rank 0 has {keys[0]} "
                    f"and rank {rank} has {theirs}"
                )

    def average(self, logs: Logs) -> list[list[str]]:
        """Average the metrics that all ranks have logged, and return each rank's metric names."""
        if logs is None:
            return []
        samples = _count_samples(self.model)
        if self._training_samples is not None:
            samples = {**self._training_samples, **{f"val_{k}": n for k, n in samples.items()}}
        arrays = {key: _as_array(logs[key]) for key in sorted(logs)}
        own = {
            key: (array, samples.get(key, 0.0))
            for key, array in arrays.items()
            if array.dtype.kind in "biuf"
        }
        of_ranks = allgather_object(own, "keras.metrics")
        for key in set(own).intersection(*of_ranks):
            mean = _mean([theirs[key] for theirs in of_ranks])
            logs[key] = mean if mean.ndim else float(mean)
        return [list(theirs) for theirs in of_ranks]


def with_early_averages(callbacks: list[Any], library: Any) -> list[Any]:
    """Return a list of callbacks in which the metrics are averaged before any sees them.

    Values that callbacks add to the logs are averaged before each callback that acts on a metric,
    such as EarlyStopping.
    """
    averager = next((each for each in callbacks if isinstance(each, MetricAverageCallback)), None)
    if averager is None:
        return callbacks
    deciders = library.callbacks.EarlyStopping, library.callbacks.ReduceLROnPlateau
    first = _FirstAverage(averager, [isinstance(each, deciders) for each in callbacks].count(True))
    arranged: list[Any] = [first]
    for each in callbacks:
        arranged += [_LaterAverage(first), each] if isinstance(each, deciders) else [each]
    return arranged


class _FirstAverage(Callback):
    def __init__(self, averager: MetricAverageCallback, deciders: int) -> None:
        super().__init__()
        self._supports_tf_logs = False
        self.averager, self._deciders = averager, deciders
        self.has_same_deciders = False

    def on_train_begin(self, logs: Logs = None) -> None:
        self.has_same_deciders = len(set(allgather_object(self._deciders, "keras.deciders"))) == 1

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.averager.average(logs)


class _LaterAverage(Callback):
    def __init__(self, first: _FirstAverage) -> None:
        super().__init__()
        self._supports_tf_logs = False
        self._first = first

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self._first.has_same_deciders:  # Otherwise some ranks would not take part.
            self._first.averager.average(logs)


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):  # type: ignore[misc]
    """A `ModelCheckpoint` that saves only the best model. Set its `filepath` before `fit`.

    The arguments are those of Keras's `ModelCheckpoint`.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
    ) -> None:
        # Pass a dummy path, since Keras 3 checks it immediately.
        super().__init__(
            "unset.weights.h5" if save_weights_only else "unset.keras",
            monitor=monitor,
            verbose=verbose,
            save_best_only=True,
            save_weights_only=save_weights_only,
            mode=mode,
            save_freq=save_freq,
        )
        self.filepath: Any = None

    def on_train_begin(self, logs: Logs = None) -> None:
        """Raise now, rather than after an epoch, if `filepath` is not set."""
        if self.filepath is None:
            raise ValueError("Set the filepath of BestModelCheckpoint before training")
        self.filepath = str(self.filepath)
        super().on_train_begin(logs)


def _as_array(value: Any) -> Any:
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


def _count_samples(model: Any) -> dict[str, float]:
    """Return the number of samples behind each metric: its own count, or else the loss's."""
    metrics = [part for each in getattr(model, "metrics", ()) for part in (each, *_parts_of(each))]
    counted = [each for each in metrics if is_variable(getattr(each, "count", None))]
    counts = zip(counted, backend.read([each.count for each in counted]))
    own = {each.name: float(count) for each, count in counts if count.ndim == 0 and count > 0}
    return {each.name: own.get(each.name, own.get("loss", 0.0)) for each in metrics}


def _parts_of(metric: Any) -> list[Any]:
    """Return the metrics given to `compile`, which Keras 3 keeps inside one of its own."""
    return list(metric.metrics) if metric.name == "compile_metrics" and metric.built else []


def _mean(values_and_samples: list[tuple[Any, float]]) -> Any:
    sampled = [pair for pair in values_and_samples if pair[1] > 0]
    values, weights = zip(*(sampled or values_and_samples))
    values = np.array(values, np.float64)
    # It has been averaged before. Averaging again could change its last bits.
    if (values == values[0]).all():
        return values[0]
    return np.average(values, axis=0, weights=weights if sampled else None)
