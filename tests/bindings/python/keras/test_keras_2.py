"""What only Keras 2 has: `minimize`, legacy optimizers, and graph mode."""

import numpy as np
import pytest
from keras_stack import hvd, keras, tf
from keras_training import (
    IN_PAIRS,
    MOMENTUM,
    RATE,
    STEPS,
    CountingCompressor,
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
    own_path,
    sgd,
)

pytestmark = pytest.mark.usefixtures("on_tf_keras")


def legacy_sgd():
    return getattr(keras.optimizers, "legacy", keras.optimizers).SGD(RATE, MOMENTUM)


@pytest.mark.parametrize("make", [sgd, legacy_sgd])
@pytest.mark.parametrize("scaled", [False, True])
def test_computed_gradients_are_reduced_and_then_applied_as_they_are(make, scaled):
    model, compression = make_model(), CountingCompressor()
    optimizer = hvd.DistributedOptimizer(make(), op=hvd.Sum, compression=compression)
    if scaled:
        optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer)

    def loss():
        return tf.reduce_mean(tf.square(model(X[0, hvd.rank()]) - Y[0, hvd.rank()]))

    pairs = optimizer.compute_gradients(loss, model.weights)
    expected = gradients_of(initial_weights(), X[0], Y[0])
    assert_close([gradient / 2 for gradient, _ in pairs], expected)
    optimizer.apply_gradients(pairs)
    optimizer.minimize(loss, model.weights)
    assert_trained(model, descend([0, 0], factor=2))
    assert compression.count == 4


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_legacy_optimizer_trains_the_model_of_the_root(mode, scaled, passes):
    def train():
        optimizer, x = (
            hvd.DistributedOptimizer(legacy_sgd(), backward_passes_per_step=passes),
            X.copy(),
        )
        steps = list(range(STEPS)) if passes == 1 else list(IN_PAIRS)
        if scaled:
            optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer)
            x[2, 1, 0, 0] = np.inf
            del steps[2 // passes]
        model = make_model(optimizer, seed=hvd.rank())
        fit(model, broadcasting(), hvd.callbacks.MetricAverageCallback(), x=x)
        assert_trained(model, descend(steps, factor=passes))
        assert keras.backend.get_value(optimizer.iterations) == STEPS

    if mode == "eager":
        train()
    else:
        with tf.Graph().as_default():
            train()


def test_the_momentum_of_a_legacy_optimizer_is_corrected_for_one_batch():
    model = make_model(hvd.DistributedOptimizer(legacy_sgd()))
    fit(model, hvd.callbacks.LearningRateScheduleCallback(RATE / 2, 1.0))
    momenta = [MOMENTUM / 2] + [MOMENTUM] * (STEPS - 1)
    assert_trained(model, descend(rates=[RATE / 2] * STEPS, momenta=momenta))
    assert model.optimizer.momentum.numpy() == MOMENTUM


def test_a_legacy_optimizer_is_loaded_with_its_state(tmp_path):
    model = make_model(hvd.DistributedOptimizer(legacy_sgd()))
    fit(model, steps=slice(2))
    model.save(own_path(tmp_path, "model.h5"))
    if hvd.rank() == 0:
        model = hvd.load_model(own_path(tmp_path, "model.h5"), legacy_opts=True)
    else:
        model = make_model(hvd.DistributedOptimizer(legacy_sgd()), seed=1)
    assert len(model.optimizer.variables) == len(model.optimizer.variables())
    fit(model, broadcasting(), steps=slice(2, None))
    assert_trained(model, descend())


def test_in_graph_mode_collectives_run_in_the_session_of_keras():
    with tf.Graph().as_default():
        variable = keras.backend.variable(float(hvd.rank()))
        hvd.broadcast_global_variables(1)
        assert keras.backend.get_value(variable) == 1
        assert hvd.allreduce([hvd.rank() + 1.0]).tolist() == [1.5]
        assert hvd.allgather([hvd.rank()]).tolist() == [0, 1]
        assert hvd.broadcast([hvd.rank()], 1).tolist() == [1]
        assert hvd.reducescatter([1.0, 2.0], op=hvd.Sum).tolist() == [[2], [4]][hvd.rank()]
        loss = variable * (hvd.rank() + 1.0)
        gradients = hvd.DistributedOptimizer(legacy_sgd()).get_gradients(loss, [variable])
        assert tf.compat.v1.keras.backend.get_session().run(gradients) == [1.5]


def test_in_graph_mode_the_state_and_the_warm_up_work():
    with tf.Graph().as_default():
        model = make_model(hvd.DistributedOptimizer(legacy_sgd()), seed=hvd.rank())
        state = hvd.elastic.KerasState(model, batch=0, epoch=0)
        state.sync()
        callbacks = [
            hvd.callbacks.LearningRateWarmupCallback(RATE, 1, momentum_correction=False),
            hvd.elastic.CommitStateCallback(state),
            hvd.elastic.UpdateBatchStateCallback(state),
            hvd.elastic.UpdateEpochStateCallback(state),
        ]
        fit(model, *callbacks)
        model.set_weights(initial_weights())
        state.restore()
        rates = [RATE / 2 * (1 + step / STEPS) for step in range(1, STEPS + 1)]
        assert_trained(model, descend(rates=rates))
        assert (state.epoch, state.batch) == (1, 0)
