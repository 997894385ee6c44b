"""`DistributedGradientTape`, a gradient tape that returns the gradients of all ranks."""

from __future__ import annotations

import functools
from typing import Any, List, Sequence, Tuple

import tensorflow as tf

from horovod.common.gradient_options import read_groups
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.common.reduce_ops import Average
from horovod.tensorflow.compression import Compression, Compressor
from horovod.tensorflow.gradients import GradientReducer
from horovod.tensorflow.variables import is_variable

_Pairs = List[Tuple[Any, Any]]


def DistributedGradientTape(  # noqa: N802
    gradtape: tf.GradientTape,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | Sequence[Sequence[Any]] | None = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Wrap a tape so that its `gradient` method reduces the gradients over all ranks.

    The result shares the recording of `gradtape`. The other arguments are those of
    `DistributedOptimizer`.
    """
    if not isinstance(gradtape, tf.GradientTape):
        raise TypeError(f"Expected a tf.GradientTape, not {type(gradtape).__name__}")
    if isinstance(gradtape, _Distributed):
        raise ValueError("This tape is distributed already; wrap it only once")
    tape: Any = object.__new__(_subclass_of(gradtape.__class__))
    tape.__dict__ = gradtape.__dict__
    tape._reducer = GradientReducer(
        "DistributedGradientTape",
        device_dense=device_dense,
        device_sparse=device_sparse,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        op=op,
        gradient_predivide_factor=gradient_predivide_factor,
        groups=read_groups(groups, num_groups, is_variable, lambda each: each.name),
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )
    return tape


def PartialDistributedGradientTape(  # noqa: N802
    gradtape: tf.GradientTape,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | Sequence[Sequence[Any]] | None = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """Like `DistributedGradientTape`, but never reduce the gradients of `local_layers`.

    `local_layers` is a Keras layer or a list of layers.
    """
    from horovod._keras.layers import trainable_weights_of

    tape = DistributedGradientTape(
        gradtape,
        device_dense,
        device_sparse,
        compression,
        sparse_as_dense,
        op,
        gradient_predivide_factor,
        num_groups,
        groups,
        process_set,
        scale_local_gradients,
    )
    for weight in [] if local_layers is None else trainable_weights_of(local_layers):
        tape.register_local_source(weight)
    return tape


class _Distributed(tf.GradientTape):  # type: ignore[misc]
    # All other state is in the `__dict__` that is shared with the plain tape.
    __slots__ = ("_reducer",)
    _reducer: GradientReducer

    def register_local_source(self, source: Any) -> None:
        """Never reduce the gradient of `source`. See `scale_local_gradients`."""
        self._reducer.add_local(source)

    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: Any = False,
        unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
    ) -> Any:
        """Return the reduced gradients, in the structure of `sources`.

        With `use_generic_names` the ops are named `grad_<i>`, for ranks whose graphs differ.
        """
        # The argument order of a plain tape.
        if isinstance(use_generic_names, (str, tf.UnconnectedGradients)):
            use_generic_names, unconnected_gradients = False, use_generic_names
        gradients = super().gradient(target, sources, output_gradients, unconnected_gradients)
        reduced = self._reducer.reduce(
            tf.nest.flatten(gradients),
            tf.nest.flatten(sources),
            use_generic_names,
            is_early=True,
            is_new=True,
        )
        return tf.nest.pack_sequence_as(gradients, reduced)

    def get_local_and_global_gradients(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
    ) -> tuple[_Pairs, _Pairs]:
        """Return two lists of (source, gradient) pairs: the local ones, and the reduced ones."""
        sources = tf.nest.flatten(sources)
        gradients = self.gradient(target, sources, output_gradients, use_generic_names)
        local: _Pairs = []
        shared: _Pairs = []
        for pair in zip(sources, gradients):
            (local if self._reducer.is_local(pair[0]) else shared).append(pair)
        return local, shared


@functools.lru_cache(maxsize=None)
def _subclass_of(plain: type) -> type:
    return type(plain.__name__, (_Distributed, plain), {"__module__": __name__})
