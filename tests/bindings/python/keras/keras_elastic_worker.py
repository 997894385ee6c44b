"""Trains through the death of a worker and the arrival of its replacement."""

import os
import signal

from elastic_job import is_first_time, resize, tell
from keras_stack import hvd, keras
from keras_training import RANKS, ROWS, X, Y, make_model, rows, sgd

EPOCHS = 3


class InjectFailure(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        if (state.epoch, batch, hvd.rank()) == (1, 3, 1) and is_first_time("death"):
            os.kill(os.getpid(), signal.SIGKILL)
        if (state.epoch, batch) == (2, 1) and "NEVER_GROWS" not in os.environ:
            resize(state, RANKS)


@hvd.elastic.run
def train(state):
    tell(("start", hvd.rank(), hvd.size(), state.epoch, state.batch))
    # Whatever the number of ranks, a step covers the same rows.
    share = slice(hvd.rank(), None, hvd.size())
    callbacks = [
        hvd.elastic.CommitStateCallback(state, batches_per_commit=2),
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.UpdateEpochStateCallback(state),
        InjectFailure(),
    ]
    options = {"epochs": EPOCHS - state.epoch, "verbose": 0, "shuffle": False}
    batch_size = RANKS * ROWS // hvd.size()
    model.fit(rows(X[:, share]), rows(Y[:, share]), batch_size, callbacks=callbacks, **options)


hvd.init()
model = make_model(hvd.DistributedOptimizer(sgd()), seed=hvd.rank())
state = hvd.elastic.KerasState(model, batch=0, epoch=0)
train(state)
tell(("end", [each.tolist() for each in model.get_weights()]))
