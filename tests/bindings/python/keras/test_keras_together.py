"""Ranks whose data or callbacks differ stay together in `fit`, or are told why they cannot."""

import os
import sys
from unittest import mock

import cloudpickle
import numpy as np
import pytest
from keras_stack import hvd, hvd_tf, keras, tf
from keras_training import (
    MOMENTUM,
    RATE,
    ROWS,
    STEPS,
    X,
    Y,
    assert_close,
    assert_trained,
    broadcasting,
    descend,
    fit,
    gradients_of,
    initial_weights,
    make_model,
    reports,
    rows,
    sgd,
)

from horovod.common.exceptions import HorovodInternalError
from horovod.common.objects import allgather_object


def descend_unevenly(lengths, epochs=1, rates=None):
    """A rank without a batch adds nothing, but counts."""
    weights, velocities = initial_weights(), [0, 0]
    for count, step in enumerate([*range(max(lengths))] * epochs):
        ranks = [rank for rank, length in enumerate(lengths) if step < length]
        gradients = gradients_of(weights, X[step, ranks], Y[step, ranks])
        rate = (RATE if rates is None else rates[count]) * len(ranks) / len(lengths)
        velocities = [MOMENTUM * v - rate * g for v, g in zip(velocities, gradients)]
        weights = [w + v for w, v in zip(weights, velocities)]
    return weights


def of_unknown_length(length):
    batches = tf.data.Dataset.from_tensor_slices((X[:length, hvd.rank()], Y[:length, hvd.rank()]))
    return batches.filter(lambda x, y: True)


def logging(name, values):
    def add(epoch, logs):
        logs[name] = values[hvd.rank()][epoch]

    return keras.callbacks.LambdaCallback(on_epoch_end=add)


@pytest.mark.usefixtures("on_quickest_keras")
def test_a_short_rank_validates_with_the_weights_of_the_longest_and_shares_its_warm_up():
    model, lengths = make_model(hvd.DistributedOptimizer(sgd())), (2, 4)
    warm_up = hvd.callbacks.LearningRateWarmupCallback(RATE, 1, momentum_correction=False)
    options = {"epochs": 2, "validation_data": (rows(X[5]), rows(Y[5]))}
    with reports() as texts:
        history = fit(model, warm_up, steps=slice(lengths[hvd.rank()]), **options).history
    rates = [RATE / 2 * (1 + min(step / 4, 1)) for step in range(1, 9)]
    assert_trained(model, descend_unevenly(lengths, 2, rates))
    assert_close(*allgather_object(history["val_loss"]), 0)
    assert (model.optimizer.iterations.numpy(), texts) == (8, [])


@pytest.mark.parametrize(("lengths", "steps_per_execution"), [((3, 1), 1), ((5, 6), 3)])
@pytest.mark.usefixtures("on_tf_keras")
def test_the_lengths_need_not_be_known(lengths, steps_per_execution):
    model = make_model(hvd.DistributedOptimizer(sgd()), steps_per_execution=steps_per_execution)
    data = of_unknown_length(lengths[hvd.rank()])
    if steps_per_execution > 1:  # Keras 2 takes only data of a known length then.
        data = data.apply(tf.data.experimental.assert_cardinality(lengths[hvd.rank()]))
    model.fit(data, epochs=2, verbose=0)
    assert_trained(model, descend_unevenly(lengths, 2))


@pytest.mark.usefixtures("on_one_keras")
def test_a_rank_may_run_out_within_an_execution_that_collectives_follow():
    model = make_model(hvd.DistributedOptimizer(sgd()), steps_per_execution=4)
    averaging = keras.callbacks.LambdaCallback()
    averaging.on_train_batch_end = lambda batch, logs: hvd.allreduce(1.0)
    fit(model, broadcasting(), averaging, steps=slice([3, 6][hvd.rank()]))
    assert_trained(model, descend_unevenly((3, 6)))


@pytest.mark.usefixtures("on_one_keras")
def test_a_short_rank_keeps_the_statistics_of_its_local_layers():
    own = keras.layers.BatchNormalization(momentum=0.0)
    model = keras.Sequential([keras.Input(X.shape[-1:]), own, keras.layers.Dense(1)])
    model.compile(hvd.PartialDistributedOptimizer(sgd(), local_layers=own), "mse")
    with reports():
        fit(model, steps=slice(1 + hvd.rank()))
    assert_close([own.moving_mean.numpy()], [X[hvd.rank(), hvd.rank()].mean(0)])


@pytest.mark.usefixtures("on_one_keras")
def test_one_rank_alone_may_have_early_stopping_after_a_callback_with_a_collective():
    gathering = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: hvd.allgather_object(0))
    own = [keras.callbacks.EarlyStopping("loss", patience=9)] * (hvd.rank() == 0)
    model = make_model(hvd.DistributedOptimizer(sgd()))
    fit(model, hvd.callbacks.MetricAverageCallback(), gathering, *own)
    assert_trained(model, descend())


@pytest.mark.usefixtures("on_tf_keras")
def test_sums_that_miss_their_update_are_an_error_on_all_ranks():
    model = make_model(hvd.DistributedOptimizer(sgd(), backward_passes_per_step=2))
    with pytest.raises(HorovodInternalError, match="Rank 0 has run out of batches between two"):
        model.fit(of_unknown_length(3 + hvd.rank()), verbose=0)


@pytest.mark.usefixtures("on_one_keras")
def test_a_collective_that_a_short_rank_cannot_stand_in_for_raises_on_all_ranks():
    gathering = keras.callbacks.LambdaCallback()
    gathering.on_train_batch_end = lambda batch, logs: hvd.allgather([batch])
    model = make_model(hvd.DistributedOptimizer(sgd()))
    complaint = ["cannot stand in for them", "not supported with Join"][hvd.rank()]
    with pytest.raises(Exception, match=complaint):
        fit(model, gathering, steps=slice(1 + hvd.rank()))


@pytest.mark.usefixtures("on_one_keras")
def test_a_rank_with_fewer_epochs_may_join_by_itself():
    model = make_model(hvd.DistributedOptimizer(sgd()))
    fit(model, epochs=1 + 2 * hvd.rank(), steps=slice(2))
    assert hvd.join() == 1
    assert model.optimizer.iterations.numpy() == 2 + 4 * hvd.rank()


@pytest.mark.slow
def test_the_ranks_of_a_process_set_stand_in_for_each_other(keras_job):
    def train():
        pair = hvd.add_process_set([1, 2])
        model = make_model(hvd.DistributedOptimizer(sgd(), process_set=pair))
        if hvd.rank() > 0:
            share = (rows(each[: hvd.rank(), hvd.rank() - 1]) for each in (X, Y))
            model.fit(*share, ROWS, verbose=0, shuffle=False)
            assert_close(model.get_weights(), descend_unevenly((1, 2)))
        hvd.remove_process_set(pair)

    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    keras_job("tensorflow", 3).call(train)


@pytest.mark.usefixtures("on_tf_keras")
def test_a_step_with_a_distributed_tape_may_have_uneven_batches():
    class Taped(keras.Model):
        def train_step(self, batch):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(self(batch[0]) - batch[1]))
            gradients = hvd_tf.DistributedGradientTape(tape).gradient(loss, self.trainable_weights)
            self.optimizer.apply_gradients(zip(gradients, self.trainable_weights))
            return {"own": loss}

    plain = make_model(seed=hvd.rank())
    model = Taped(plain.input, plain.output)
    model.compile(sgd())
    fit(model, broadcasting(), steps=slice(2 - hvd.rank()))
    assert_trained(model, descend_unevenly((2, 1)))


@pytest.mark.usefixtures("on_one_keras")
def test_each_rank_counts_by_its_samples_in_training_and_in_validation():
    model = make_model(hvd.DistributedOptimizer(keras.optimizers.SGD(0.0)), metrics=["mae"])
    validation = [(X[5, 0], Y[5, 0]), (X[5, 1, :1], Y[5, 1, :1])]
    steps, averaging = slice(1 + 2 * hvd.rank()), hvd.callbacks.MetricAverageCallback()
    logs = fit(model, averaging, steps=steps, validation_data=validation[hvd.rank()]).history
    kernel, bias = initial_weights()
    errors = X @ kernel + bias - Y
    trained = np.concatenate([errors[0, 0], *errors[:3, 1]])
    validated = np.concatenate([errors[5, 0], errors[5, 1, :1]])
    for prefix, each in ("", trained), ("val_", validated):
        assert_close(
            logs[f"{prefix}loss"] + logs[f"{prefix}mae"], [(each**2).mean(), abs(each).mean()]
        )


@pytest.mark.parametrize("place", range(5))
@pytest.mark.usefixtures("on_one_keras")
def test_the_place_of_the_averaging_callback_does_not_matter(place):
    # The mean falls twice and then stays. Rank 0's score never falls.
    callbacks = [
        keras.callbacks.EarlyStopping("loss", patience=9),
        logging("score", [[5] * 6, [5, 3, 1, 1, 1, 1]]),
        keras.callbacks.ReduceLROnPlateau("score", 0.5, patience=1, mode="min"),
        keras.callbacks.EarlyStopping("score", patience=2, mode="min"),
    ]
    callbacks.insert(place, hvd.callbacks.MetricAverageCallback())
    model = make_model(hvd.DistributedOptimizer(sgd()))
    with reports() as texts:
        history = fit(model, *callbacks, steps=slice(1), epochs=6).history
    assert (history["score"], texts) == ([5, 4, 3, 3, 3], [])
    assert_trained(model, descend([0] * 5, rates=[RATE] * 4 + [RATE / 2]))


@pytest.mark.usefixtures("on_one_keras")
def test_ranks_that_decide_by_their_own_metrics_are_reported_and_stop_together():
    scores = logging("score", [[5] * 6, [5, 4, 3, 2, 1, 0]])
    for decider, complaint, epochs in [
        (keras.callbacks.EarlyStopping, "such as rank 0, stop after epoch 2, so all stop", 2),
        (keras.callbacks.ReduceLROnPlateau, "is 0.0125 on rank 0 and 0.125 on rank 1", 6),
    ]:
        model = make_model(hvd.DistributedOptimizer(sgd()))
        with reports() as texts:
            history = fit(
                model, scores, decider("score", patience=1, mode="min"), steps=slice(1), epochs=6
            )
        assert complaint in texts[0]
        assert "MetricAverageCallback" in texts[0]
        assert len(history.epoch) == epochs


@pytest.mark.usefixtures("on_keras")
def test_a_forgotten_broadcast_is_reported_outside_fit_too():
    model = make_model(hvd.DistributedOptimizer(sgd()), seed=hvd.rank())
    with reports() as texts:
        for step in range(3):
            model.train_on_batch(X[step, hvd.rank()], Y[step, hvd.rank()])
    assert len(texts) == 1
    assert "kernel" in texts[0]
    assert "a forgotten broadcast" in texts[0]


@pytest.mark.usefixtures("on_tf_keras")
def test_a_step_that_bypasses_the_optimizer_is_caught():
    class Bypassing(keras.Model):
        def train_step(self, batch):
            for weight in self.trainable_weights:
                weight.assign(weight - tf.reduce_mean(batch[0]))
            return {}

    plain = make_model()
    model = Bypassing(plain.input, plain.output)
    model.compile(hvd.DistributedOptimizer(sgd()))
    with reports(), mock.patch.dict(os.environ, HOROVOD_REPLICA_CHECK="error"):  # noqa: SIM117
        with pytest.raises(HorovodInternalError, match=r"At step 2, the tensor .*kernel"):
            fit(model, broadcasting(), steps=slice(STEPS))
