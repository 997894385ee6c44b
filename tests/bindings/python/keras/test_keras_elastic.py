"""The elastic state of a Keras model, and the callbacks that keep the progress of `fit` in it."""

import itertools
import sys
from pathlib import Path

import pytest
from elastic_job import run_elastic, told
from keras_stack import BACKENDS, environment_for, hvd, keras, slow_except
from keras_training import (
    IN_PAIRS,
    RATE,
    STEPS,
    assert_close,
    assert_trained,
    descend,
    fit,
    initial_weights,
    make_model,
    sgd,
)

WORKER = Path(__file__).with_name("keras_elastic_worker.py")


class InterruptionError(Exception):
    pass


def interrupting(at):
    """Raises at the start of the batch with this number, counted over the epochs."""
    batches = itertools.count()

    def raise_in_time(batch, logs):
        if next(batches) == at:
            raise InterruptionError

    callback = keras.callbacks.LambdaCallback()
    callback.on_train_batch_begin = raise_in_time
    return callback


def keeping(state, batches_per_commit=1):
    return [
        hvd.elastic.CommitStateCallback(state, batches_per_commit),
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.UpdateEpochStateCallback(state),
    ]


@pytest.mark.usefixtures("on_one_keras")
def test_a_model_must_be_built():
    with pytest.raises(ValueError, match="must be built first"):
        hvd.elastic.KerasState(keras.Sequential([keras.layers.Dense(1)]))


@pytest.mark.usefixtures("on_keras")
def test_sync_gives_a_new_worker_the_slots_the_rate_and_the_values():
    model = make_model(hvd.DistributedOptimizer(sgd()))
    fit(model, steps=slice(3))
    if hvd.rank() == 1:
        model = make_model(hvd.DistributedOptimizer(keras.optimizers.SGD(4 * RATE, 0.5)), seed=1)
    state = hvd.elastic.KerasState(model, note=hvd.rank())
    state.sync()
    model.set_weights(initial_weights(2))
    state.restore()
    fit(model, steps=slice(3, None))
    assert_trained(model, descend())
    assert (state.note, model.optimizer.iterations.numpy()) == (0, STEPS)


@pytest.mark.usefixtures("on_keras")
def test_an_interrupted_fit_resumes_after_the_last_committed_batch():
    model = make_model(hvd.DistributedOptimizer(sgd(), backward_passes_per_step=2))
    state = hvd.elastic.KerasState(model, batch=0, epoch=0)
    # Before any commit; after the first batch; again in that epoch; and at the start of the next.
    for every, at, progress in [(4, 3, (0, 0)), (1, 1, (0, 0)), (3, 5, (0, 2)), (4, 7, (1, 0))]:
        with pytest.raises(InterruptionError):
            fit(model, *keeping(state, every), interrupting(at), epochs=2 - state.epoch)
        state.restore()
        assert (state.epoch, state.batch) == progress
    fit(model, *keeping(state), epochs=2, initial_epoch=state.epoch)
    assert_trained(model, descend(IN_PAIRS * 2, factor=2))
    assert (state.epoch, state.batch) == (2, 0)


@pytest.mark.usefixtures("on_quickest_keras")
def test_an_epoch_of_executions_of_several_steps_is_resumed():
    model = make_model(hvd.DistributedOptimizer(sgd()), steps_per_execution=2)
    state = hvd.elastic.KerasState(model, batch=0, epoch=0)
    with pytest.raises(InterruptionError):
        fit(model, *keeping(state), interrupting(2))
    state.restore()
    fit(model, *keeping(state))
    assert_trained(model, descend())


@pytest.mark.usefixtures("on_one_keras")
def test_an_epoch_whose_batches_were_all_done_keeps_its_metrics():
    def interrupt(epoch, logs):
        losses.append(logs["loss"])
        raise InterruptionError

    model, losses = make_model(hvd.DistributedOptimizer(sgd())), []
    state = hvd.elastic.KerasState(model, batch=0, epoch=0)
    with pytest.raises(InterruptionError):
        fit(model, keras.callbacks.LambdaCallback(on_epoch_end=interrupt), *keeping(state))
    state.restore()
    assert_close(fit(model, *keeping(state)).history["loss"], losses)
    assert_trained(model, descend())


@pytest.mark.usefixtures("on_one_keras")
def test_commits_come_every_so_many_batches_and_at_the_end_of_an_epoch():
    class Recording(hvd.elastic.KerasState):
        def save(self):
            commits.append((self.epoch, self.batch))

    model, commits = make_model(hvd.DistributedOptimizer(sgd())), []
    callbacks = keeping(Recording(model, batch=0, epoch=5), batches_per_commit=5)
    fit(model, *callbacks, epochs=2)
    fit(model, *callbacks[::-1])
    assert commits == [(5, 4), (6, 0), (6, 3), (7, 0), (7, 4), (8, 0)]


# The last is JAX, if there is a choice: it starts soonest, and a failed step destroys the most.
@pytest.mark.parametrize("framework", slow_except(BACKENDS[-1]))
def test_fit_survives_the_death_of_a_worker(tmp_path, framework):
    variables = environment_for(framework)
    names = "KERAS_BACKEND", "OMP_NUM_THREADS", "TF_CPP_MIN_LOG_LEVEL", "CUDA_VISIBLE_DEVICES"
    settings = [f"{name}={variables[name]}" for name in names]
    events = told(run_elastic(tmp_path, "localhost:2", ["env", *settings, sys.executable, WORKER]))
    starts = [event[2:] for event in events if event[:2] == ("start", 0)]
    assert starts[0] == (2, 0, 0)
    assert starts[1][1:] == (1, 1)  # The last commit before the death.
    assert starts[-1][0] == 2
    ends = [event[1] for event in events if event[0] == "end"]
    assert ends[0] == ends[1]
    assert_close(ends[0], descend([*range(STEPS)] * 3))
