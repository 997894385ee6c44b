"""Batch normalization with the statistics of all ranks' batches."""

from __future__ import annotations

from typing import Any

from horovod._keras.library import is_keras_3, keras


@keras.utils.register_keras_serializable("horovod")
class SyncBatchNormalization(keras.layers.BatchNormalization):  # type: ignore[misc]
    """Like Keras's `BatchNormalization`, with the statistics of all ranks' batches.

    In training, its forward and backward passes are collectives. The batches may differ in size,
    and may be empty.

    Args:
        fused: Must be False.
        **kwargs: As for `BatchNormalization`.
    """

    _is_horovod_layer = True  # horovod._keras.batch_norm does the work.

    def __init__(self, fused: bool | None = False, **kwargs: Any) -> None:
        if fused or fused is None:
            raise ValueError("SyncBatchNormalization has no fused form; pass fused=False")
        super().__init__(**kwargs, **({} if is_keras_3(keras) else {"fused": False}))
