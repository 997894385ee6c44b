"""Elastic training, which continues when workers join or leave.

Callbacks keep the progress of `fit` in a state, and commit it:

    @hvd.elastic.run
    def train(state):
        callbacks = [
            hvd.elastic.CommitStateCallback(state),
            hvd.elastic.UpdateBatchStateCallback(state),
            hvd.elastic.UpdateEpochStateCallback(state),
        ]
        model.fit(share_of_data(), epochs=epochs - state.epoch, callbacks=callbacks)

    train(hvd.elastic.KerasState(model, batch=0, epoch=0))
"""

from horovod._keras.callbacks.progress import (
    CommitStateCallback,
    UpdateBatchStateCallback,
    UpdateEpochStateCallback,
)
from horovod._keras.elastic import KerasState, TensorFlowKerasState, run

__all__ = [
    "CommitStateCallback",
    "KerasState",
    "TensorFlowKerasState",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]
