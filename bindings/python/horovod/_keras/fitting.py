"""Adds our own callbacks to each `fit` of a distributed model, before and after the user's.

Neither an optimizer nor a callback can see the list of callbacks, so `Model.fit` is wrapped.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
from typing import Any, Callable, Iterator

from horovod import _native
from horovod._keras.callbacks.broadcast import BroadcastGlobalVariablesCallback
from horovod._keras.callbacks.consistency import ConsistencyCheck, ConsistencyCheckEnd
from horovod._keras.callbacks.metrics import MetricAverageCallback, with_early_averages
from horovod._keras.callbacks.replicas import Replica
from horovod._keras.callbacks.uneven import callback_for
from horovod._keras.library import is_keras_3
from horovod._keras.model_state import has_own_step, training_optimizers_of
from horovod._keras.optimizer.mixin import distribution_of
from horovod.common.array_replicas import postponed_while
from horovod.common.process_sets import ProcessSet, global_process_set

_CALLBACKS = 5  # The position of `callbacks` among the arguments of `fit`.


@functools.lru_cache(maxsize=None)
def patch_fit(library: Any) -> None:
    """Wrap `fit` in this Keras. It behaves as before for a model that is not distributed."""
    classes = [library.Model]
    if not is_keras_3(library):  # In graph mode, a model gets another base class.
        classes.append(importlib.import_module(f"{library.Model.__module__}_v1").Model)
    for cls in classes:
        cls.fit = _with_our_callbacks(cls.fit, library)


def _with_our_callbacks(fit: Callable[..., Any], library: Any) -> Callable[..., Any]:
    @functools.wraps(fit)
    def patched_fit(model: Any, *args: Any, **kwargs: Any) -> Any:
        given: Any = args[_CALLBACKS] if len(args) > _CALLBACKS else kwargs.get("callbacks")
        is_container = isinstance(given, library.callbacks.CallbackList)
        own = given.callbacks if is_container else _flatten(given)

        def fit_with(callbacks: list[Any]) -> Any:
            if is_container:
                with _holding(given, callbacks, model):
                    return fit(model, *args, **kwargs)
            if len(args) > _CALLBACKS:
                return fit(model, *args[:_CALLBACKS], callbacks, *args[_CALLBACKS + 1 :], **kwargs)
            return fit(model, *args, **{**kwargs, "callbacks": callbacks})

        averaged, process_set = with_early_averages(own, library), _find_process_set(model, own)
        if process_set is None:
            return fit(model, *args, **kwargs) if averaged is own else fit_with(averaged)
        replica = Replica(model, process_set, own)
        uneven = callback_for(replica)
        consistency = ConsistencyCheck(replica, uneven)
        try:
            with postponed_while(replica.awaits_broadcast):
                return fit_with([uneven, consistency, *averaged, ConsistencyCheckEnd(consistency)])
        except Exception as error:
            uneven.share_failure(error)
            raise

    return patched_fit


@contextlib.contextmanager
def _holding(container: Any, callbacks: list[Any], model: Any) -> Iterator[None]:
    """Temporarily replace the contents of the user's `CallbackList` by `callbacks`."""
    own, container.callbacks = container.callbacks, callbacks
    for each in callbacks:
        if each not in own:
            each.set_model(model)
            each.set_params(getattr(container, "params", None) or {})
    try:
        yield
    finally:
        container.callbacks = own


def _flatten(callbacks: Any) -> list[Any]:
    if isinstance(callbacks, dict):
        callbacks = [callbacks[key] for key in sorted(callbacks)]
    if isinstance(callbacks, (list, tuple)):
        return [each for part in callbacks for each in _flatten(part)]
    return [] if callbacks is None else [callbacks]


def _find_process_set(model: Any, callbacks: list[Any]) -> ProcessSet | None:
    """Return the ranks that train this model together, or None if this one is alone."""
    if not _native.is_initialized():
        return None
    distributions = filter(None, map(distribution_of, training_optimizers_of(model)))
    sets = {each.settings.process_set for each in distributions}
    ours = BroadcastGlobalVariablesCallback, MetricAverageCallback
    if not sets and has_own_step(model) and any(isinstance(each, ours) for each in callbacks):
        sets = {global_process_set}
    if len(sets) != 1:
        return None
    (process_set,) = sets
    return process_set if process_set.included() and (process_set.size() or 0) > 1 else None
