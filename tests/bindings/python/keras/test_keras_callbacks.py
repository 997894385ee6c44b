"""The callbacks that broadcast, average metrics, set the learning rate, and save."""

import contextlib
import io
import os

import numpy as np
import pytest
from keras_stack import hvd, keras
from keras_training import (
    FEATURES,
    MOMENTUM,
    RATE,
    STEPS,
    X,
    Y,
    assert_close,
    assert_trained,
    broadcasting,
    descend,
    fit,
    initial_weights,
    make_model,
    own_path,
    sgd,
    values_of,
)

from horovod.common.exceptions import HorovodInternalError
from horovod.common.objects import allgather_object


def rate_recorder(rates):
    def record(batch, logs):
        rates.append(float(callback.model.optimizer.learning_rate.numpy()))

    callback = keras.callbacks.LambdaCallback()
    callback.on_train_batch_end = record
    return callback


@pytest.mark.usefixtures("on_tf_keras")
def test_a_model_that_its_first_batch_builds_is_broadcast_after_it():
    keras.utils.set_random_seed(hvd.rank())
    model = keras.Sequential([keras.layers.Dense(1), keras.layers.BatchNormalization()])
    model.compile(hvd.DistributedOptimizer(sgd()), "mse")
    callback = broadcasting()
    fit(model, callback, steps=slice(1))
    assert callback.broadcast_done
    assert_close(*allgather_object(values_of([*model.weights, *model.optimizer.variables])), 0)
    # It acts only once, so the statistics of the layer now part.
    fit(model, callback, steps=slice(1))
    means = allgather_object(model.layers[1].moving_mean.numpy())
    assert means[0] != means[1]


@pytest.mark.usefixtures("on_quickest_keras")
def test_local_variables_and_their_slots_are_not_broadcast():
    own = keras.layers.Dense(hvd.rank() + 1, kernel_initializer="ones")
    shared = make_model(seed=hvd.rank())
    unused = keras.layers.Dense(1, kernel_initializer="zeros", trainable=False)
    model = keras.Model(shared.input, shared.output + unused(own(shared.input)))
    model.compile(hvd.PartialDistributedOptimizer(sgd(), local_layers=own), "mse")
    callback = broadcasting(local_variables=own.weights)
    callback.register_local_var(unused.kernel)
    fit(model, callback)
    assert_trained(shared, descend())
    assert_close([own.kernel.numpy()], [np.ones((FEATURES, hvd.rank() + 1))])


@pytest.mark.usefixtures("on_one_keras")
def test_models_that_differ_are_refused_on_every_rank():
    model = keras.Sequential([keras.Input((FEATURES,)), keras.layers.Dense(hvd.rank() + 1)])
    model.compile(hvd.DistributedOptimizer(sgd()), "mse")
    with pytest.raises(
        HorovodInternalError, match=r"rank 1 has .*kernel.* of \(3, 2\) float32 where"
    ):
        fit(model, broadcasting())
    with pytest.raises(ValueError, match="local_variables must be a variable"):
        broadcasting(local_variables=model.layers)


@pytest.mark.usefixtures("on_quickest_keras")
def test_later_callbacks_see_the_mean_of_each_metric():
    model = make_model(hvd.DistributedOptimizer(keras.optimizers.SGD(0.0)), metrics=["mae"])
    history = fit(model, hvd.callbacks.MetricAverageCallback()).history
    kernel, bias = initial_weights()
    errors = X @ kernel + bias - Y
    assert_close([history["loss"], history["mae"]], [[(errors**2).mean()], [abs(errors).mean()]])


@pytest.mark.usefixtures("on_one_keras")
def test_metrics_match_by_name_and_must_be_the_same_on_all_ranks():
    rank, callback = hvd.rank(), hvd.callbacks.MetricAverageCallback()
    logs = dict([("a", rank), ("b", [10.0 * rank, 1]), ("note", f"{rank}")][:: 1 - 2 * rank])
    callback.on_epoch_end(0, logs)
    assert (logs["a"], logs["b"].tolist(), logs["note"]) == (0.5, [5, 1], f"{rank}")
    with pytest.raises(ValueError, match=r"rank 0 has \['m0'\] and rank 1 has \['m1'\]"):
        callback.on_epoch_end(0, {f"m{rank}": 1.0})


@pytest.mark.usefixtures("on_keras")
def test_the_warm_up_raises_the_rate_to_its_target_and_corrects_the_momentum():
    model, seen = make_model(hvd.DistributedOptimizer(sgd())), []
    warm_up = hvd.callbacks.LearningRateWarmupCallback(RATE, warmup_epochs=2, verbose=1)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        history = fit(model, warm_up, rate_recorder(seen), epochs=3).history
    rates = [RATE / 2 * (1 + min(step / (2 * STEPS), 1)) for step in range(1, 3 * STEPS + 1)]
    momenta = [MOMENTUM * new / old for new, old in zip(rates, [RATE, *rates])]
    assert_close(seen, rates)
    assert_close(history["lr"], [0.75 * RATE, RATE, RATE])
    assert_trained(model, descend([*range(STEPS)] * 3, rates=rates, momenta=momenta))
    line = "Epoch 2: the warm-up has ended at the learning rate 0.125."
    assert output.getvalue().strip() == (line if hvd.rank() == 0 else "")


@pytest.mark.usefixtures("on_one_keras")
def test_schedules_act_within_their_epochs():
    model, seen = make_model(hvd.DistributedOptimizer(sgd())), []
    schedule = hvd.callbacks.LearningRateScheduleCallback
    callbacks = [
        schedule(0.1, 0.5, start_epoch=1, end_epoch=3, momentum_correction=False),
        schedule(0.1, lambda epoch: 1 / epoch, 4, staircase=False, momentum_correction=False),
    ]
    fit(model, *callbacks, rate_recorder(seen), steps=slice(2), epochs=5)
    rates = [RATE, RATE, 0.1, 0.1, 0.05, 0.05, 0.05, 0.05, 0.1 / 4, 0.1 / 4.5]
    assert_close(seen, rates)
    assert_trained(model, descend([0, 1] * 5, rates=rates))


@pytest.mark.usefixtures("on_one_keras")
def test_a_schedule_says_what_it_lacks():
    with pytest.raises(ValueError, match="initial_lr is required"):
        hvd.callbacks.LearningRateScheduleCallback(None, 0.5)
    warm_up = hvd.callbacks.LearningRateWarmupCallback(RATE)
    warm_up.set_params({"steps": None})
    with pytest.raises(ValueError, match="pass steps_per_epoch"):
        warm_up.on_train_begin()
    decay = keras.optimizers.schedules.ExponentialDecay(0.1, 10, 0.5)
    with pytest.raises(ValueError, match="give the optimizer a number"):
        fit(make_model(hvd.DistributedOptimizer(keras.optimizers.SGD(decay))), warm_up)


@pytest.mark.usefixtures("on_one_keras")
def test_only_the_best_model_is_saved_once_there_is_a_path(tmp_path):
    model = make_model(hvd.DistributedOptimizer(sgd()))
    checkpoint = hvd.callbacks.BestModelCheckpoint(monitor="score", mode="max")
    assert checkpoint.filepath is None
    with pytest.raises(ValueError, match="Set the filepath"):
        fit(model, checkpoint)
    checkpoint.filepath = own_path(tmp_path, "{epoch}.h5")
    score = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: logs.update(score=[1, 0, 2][epoch])
    )
    fit(model, score, checkpoint, epochs=3)
    saved = [os.path.exists(checkpoint.filepath.format(epoch=epoch)) for epoch in (1, 2, 3)]
    assert saved == [True, False, True]
