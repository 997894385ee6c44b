"""Makes Keras's `BatchNormalization(synchronized=True)` use the statistics of all ranks.

Keras synchronizes only under its own distribution strategies, and has no hook for another. So this
module replaces the layer's `_moments`. It does not import Keras, but patches it when the script
does.
"""

from __future__ import annotations

import functools
import importlib.abc
import inspect
import sys
from typing import Any, Callable, Sequence

from horovod.common.layout import size
from horovod.common.life_cycle import is_elastic, is_initialized

_MODULES = tuple(
    f"{package}.layers.normalization.batch_normalization"
    for package in ("keras", "keras.src", "tf_keras.src")
)


@functools.lru_cache(maxsize=None)
def install() -> None:
    """Patch the layer of each Keras that has been imported, and of any that is imported later."""
    for name in _MODULES:
        if name in sys.modules:
            _patch(sys.modules[name])
    sys.meta_path.insert(0, _ImportHook())


class _ImportHook(importlib.abc.MetaPathFinder):
    """Finds the module with Python's other finders, and patches it after it has run."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in _MODULES:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                if module.__name__ == name:  # One loader may serve many modules.
                    _patch(module)

            spec.loader.exec_module = execute_and_patch
        return spec


def _patch(module: Any) -> None:
    is_keras_2 = hasattr(module, "BatchNormalizationBase")
    cls = module.BatchNormalizationBase if is_keras_2 else module.BatchNormalization
    if "_moments" not in vars(cls):
        raise ImportError(
            f"Horovod cannot synchronize the BatchNormalization of {module.__name__}, which has no "
            "method _moments; use an earlier Keras, or a later Horovod"
        )
    plain = cls._moments
    # Before Keras 2.12, this class takes the place of the `synchronized` argument.
    experimental = getattr(module, "SyncBatchNormalization", ())

    @functools.wraps(plain)
    def replacement(layer: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        is_wanted = getattr(layer, "synchronized", False) or isinstance(layer, experimental)
        is_ours = getattr(layer, "_is_horovod_layer", False)
        if is_ours or (is_wanted and is_initialized()):
            if not is_keras_2 and sys.modules["keras"].backend.backend() != "tensorflow":
                return _moments_in_two_passes(inputs, layer._reduction_axes, *args, **kwargs)
            from horovod.tensorflow import moments

            if not _is_alone() and (is_ours or not moments.is_left_to_keras()):
                axes = () if is_keras_2 else (layer._reduction_axes, False)
                return moments.of_all_ranks(inputs, *axes, *args, **kwargs)
        return plain(layer, inputs, *args, **kwargs)

    cls._moments = replacement
    if not is_keras_2:
        cls.__init__ = _accepting_synchronized(cls.__init__)


def _accepting_synchronized(initialize: Callable[..., None]) -> Callable[..., None]:
    """Accept `synchronized=True` on PyTorch and JAX, where Keras 3 would refuse it."""

    @functools.wraps(initialize)
    def replacement(layer: Any, *args: Any, synchronized: bool = False, **kwargs: Any) -> None:
        initialize(layer, *args, **kwargs)
        layer.synchronized |= bool(synchronized)

    # Keras inspects the argument names, and does not follow `__wrapped__`.
    vars(replacement)["__signature__"] = inspect.signature(initialize)
    return replacement


def _is_alone() -> bool:
    return not is_elastic() and size() == 1


def _moments_in_two_passes(inputs: Any, axes: Sequence[int], mask: Any) -> tuple[Any, Any]:
    """Return the mean and variance on PyTorch and JAX. Two passes avoid the need for float64."""
    from horovod._keras.backends import backend

    ops = sys.modules["keras"].ops
    # To infer a model's shapes, Keras may run it on dummy values. That must not communicate.
    state = sys.modules["keras.src.backend.common.global_state"]
    is_local = _is_alone() or state.get_global_attribute("symbolic_scope") is not None
    over_ranks: Callable[[Any], Any] = (lambda own: own) if is_local else backend.sum_over_ranks

    def total(values: Any) -> Any:
        if mask is not None:
            values = ops.where(ops.expand_dims(ops.cast(mask, "bool"), -1), values, 0)
        return ops.sum(values, axes, keepdims=True)

    count, first = ops.unstack(over_ranks(ops.stack([total(ops.ones_like(inputs)), total(inputs)])))
    count = ops.maximum(ops.stop_gradient(count), 1)
    mean = first / count
    variance = over_ranks(total(ops.square(inputs - mean))) / count
    return ops.squeeze(mean, tuple(axes)), ops.squeeze(variance, tuple(axes))
