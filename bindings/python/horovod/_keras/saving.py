"""Loads a saved model, and makes its optimizer distributed."""

from __future__ import annotations

from typing import Any, Iterable, Mapping

import numpy as np

from horovod._keras.backends import backend
from horovod._keras.library import PACKAGES, is_keras_3, keras, package_of
from horovod._keras.model_state import optimizers_in
from horovod._keras.optimizer.mixin import distribution_of
from horovod._keras.optimizer.wrapping import distribute_in_place
from horovod._keras.settings import Settings


def load_model(
    filepath: Any,
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    compression: Any = backend.compression.none,
    legacy_opts: bool = False,
    **options: Any,
) -> Any:
    """Load a saved model with its optimizer's state, and make that optimizer distributed.

    It does not communicate, so one rank may load the model and then broadcast it.

    Args:
        filepath: As for Keras's own `load_model`.
        custom_optimizers: The classes of optimizers that Keras does not know.
        custom_objects: As for Keras's own `load_model`. It takes precedence over
            `custom_optimizers`.
        compression: As for `DistributedOptimizer`.
        legacy_opts: Under Keras 2, look for the user's own optimizers among the subclasses of
            `legacy.Optimizer`. For Keras's own optimizers, the file says which kind they are.
        **options: More keywords of `DistributedOptimizer`, such as `backward_passes_per_step`.
    """
    settings = Settings(compression=compression, **options)
    classes = [*_own_optimizers(legacy_opts), *(custom_optimizers or ())]
    known: dict[str, Any] = {each.__name__: each for each in classes}
    if keras.backend.backend() == "tensorflow":
        from horovod.tensorflow.sync_batch_norm import SyncBatchNormalization

        known[SyncBatchNormalization.__name__] = SyncBatchNormalization
    # Keras 2 looks up a class that is named like one of its own in lower case.
    known.update({each.__name__.lower(): each for each in classes})
    model = keras.models.load_model(filepath, custom_objects={**known, **(custom_objects or {})})
    for optimizer in optimizers_in(getattr(model, "optimizer", None)):
        if distribution_of(optimizer) is None:
            if is_keras_3(keras) and str(filepath).endswith((".h5", ".hdf5")):
                _reload_state(optimizer, model, filepath)
            distribute_in_place(optimizer, settings)
    return model


def _reload_state(optimizer: Any, model: Any, filepath: Any) -> None:
    """Reload the state from an HDF5 file, for which Keras 3 builds an empty optimizer."""
    if not optimizer.built or len(optimizer._trainable_variables) == len(model.trainable_variables):
        return
    import h5py  # type: ignore[import-untyped]

    vars(optimizer).update(vars(type(optimizer).from_config(optimizer.get_config())))
    optimizer.build(model.trainable_variables)
    with h5py.File(filepath, "r") as file:
        group = file["optimizer_weights"]
        values = [np.asarray(group[name]) for name in group.attrs["weight_names"]]
    # The lengths may differ: an optimizer that took no step saved fewer values, and an
    # accumulator's come last.
    for variable, value in zip(optimizer.variables, values):
        if tuple(variable.shape) != value.shape:
            raise ValueError(
                f"The optimizer's state in {filepath} does not fit the model: {variable.path} has "
                f"the shape {tuple(variable.shape)}, but {value.shape} was saved"
            )
        variable.assign(value)


def _own_optimizers(is_legacy: bool) -> list[type]:
    module = keras.optimizers
    if is_legacy and not is_keras_3(keras):
        module = getattr(module, "legacy", module)  # In Keras 2.8, all optimizers are legacy ones.
    return [
        each
        for each in module.Optimizer.__subclasses__()
        if package_of(each) not in PACKAGES and not hasattr(keras.optimizers, each.__name__)
    ]
