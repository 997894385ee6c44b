"""The base class of the callbacks."""

from __future__ import annotations

from typing import Any, Dict, Optional

from horovod._keras.library import keras

Logs = Optional[Dict[str, Any]]


class Callback(keras.callbacks.Callback):  # type: ignore[misc]
    """Also works with a `tf_keras` model, in a process whose `keras` is Keras 3."""

    def __init__(self) -> None:
        super().__init__()
        # Otherwise Keras 2 would wait for each step, to convert its logs to numbers. A user's
        # subclass may expect numbers.
        self._supports_tf_logs = type(self).__module__.startswith("horovod.")

    def _implements_train_batch_hooks(self) -> bool:
        return self._overrides("batch") or self._overrides("train_batch")

    def _implements_test_batch_hooks(self) -> bool:
        return self._overrides("test_batch")

    def _implements_predict_batch_hooks(self) -> bool:
        return self._overrides("predict_batch")

    def _overrides(self, event: str) -> bool:
        hooks = f"on_{event}_begin", f"on_{event}_end"
        return any(getattr(type(self), hook) is not getattr(Callback, hook) for hook in hooks)
