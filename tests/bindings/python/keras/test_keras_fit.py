"""`fit` on two ranks equals one process on the combined batch."""

import numpy as np
import pytest
from keras_stack import HAS_XLA, IS_KERAS_2, hvd, keras, tf
from keras_training import (
    IN_PAIRS,
    RATE,
    STEPS,
    X,
    Y,
    assert_close,
    assert_trained,
    broadcasting,
    descend,
    fit,
    fit_alone,
    gradients_of,
    initial_weights,
    make_model,
    mixed_float16,
    our_warnings,
    reports,
    sgd,
)

from horovod.common import util
from horovod.common.objects import allgather_object


@pytest.mark.usefixtures("on_keras")
def test_ranks_with_different_weights_train_the_model_of_the_root():
    def adam():
        return keras.optimizers.Adam(0.05, global_clipnorm=0.5)

    model = make_model(hvd.DistributedOptimizer(adam()), seed=hvd.rank())
    with reports() as texts:
        fit(model, broadcasting(1))
    assert_trained(model, fit_alone(make_model(adam(), seed=1)))
    assert texts == []


@pytest.mark.skipif(not HAS_XLA, reason="XLA needs TensorFlow 2.13")
@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.usefixtures("on_tf_keras")
def test_xla_compiles_the_step(passes):
    optimizer = hvd.DistributedOptimizer(sgd(), backward_passes_per_step=passes)
    model = make_model(optimizer, jit_compile=True)
    fit(model)
    assert model.jit_compile
    assert_trained(model, descend(IN_PAIRS, factor=2) if passes == 2 else descend())


@pytest.mark.parametrize(
    "options",
    [{"run_eagerly": True}, {"steps_per_execution": 3}],
    ids=lambda each: next(iter(each)),
)
@pytest.mark.usefixtures("on_quickest_keras")
def test_accumulation_works_however_the_steps_are_run(options):
    optimizer = hvd.DistributedOptimizer(sgd(), backward_passes_per_step=2)
    model = make_model(optimizer, **options)
    fit(model)
    assert_trained(model, descend(IN_PAIRS, factor=2))


@pytest.mark.usefixtures("on_keras")
def test_accumulated_gradients_are_averaged_on_request():
    optimizer = hvd.DistributedOptimizer(
        sgd(), backward_passes_per_step=2, average_aggregated_gradients=True
    )
    model = make_model(optimizer, seed=hvd.rank())
    fit(model, broadcasting(), steps=slice(3))
    assert_trained(model, descend(IN_PAIRS[:1]))
    assert (optimizer.iterations.numpy(), optimizer._agg_helper.counter.numpy()) == (3, 1)
    fit(model, steps=slice(3, None))
    assert_trained(model, descend(IN_PAIRS))
    assert (optimizer.iterations.numpy(), optimizer._agg_helper.counter.numpy()) == (STEPS, 0)


@pytest.mark.usefixtures("on_quickest_keras")
def test_a_sum_is_not_divided():
    model = make_model(hvd.DistributedOptimizer(sgd(), op=hvd.Sum))
    fit(model)
    assert_trained(model, descend(factor=2))


@pytest.mark.usefixtures("on_quickest_keras")
def test_compression_rounds_and_predivision_and_groups_change_nothing_else():
    model = make_model()
    options = {"gradient_predivide_factor": 4.0, "groups": [model.weights[::-1]]}
    model.compile(
        hvd.DistributedOptimizer(sgd(), compression=hvd.Compression.fp16, **options), "mse"
    )
    fit(model)
    assert_trained(model, descend(), tolerance=3e-3)
    assert np.abs(model.get_weights()[0] - descend()[0]).max() > 1e-6


@pytest.mark.usefixtures("on_quickest_keras")
def test_a_rank_outside_the_process_set_trains_alone():
    first = hvd.add_process_set([0])
    model = make_model(hvd.DistributedOptimizer(sgd(), process_set=first))
    fit(model)
    assert_close(model.get_weights(), descend(ranks=hvd.rank()))
    hvd.remove_process_set(first)


@pytest.mark.parametrize("scaled", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.usefixtures("on_keras")
def test_local_layers_keep_their_own_gradients(scaled):
    own = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    shared = make_model()
    model = keras.Model(shared.input, shared.output + own(shared.input))
    optimizer = hvd.PartialDistributedOptimizer(
        sgd(), local_layers=own, scale_local_gradients=scaled
    )
    model.compile(optimizer, "mse")
    fit(model, broadcasting(), steps=slice(1))
    assert_trained(shared, descend([0]))
    gradient, _ = gradients_of(initial_weights(), X[0, hvd.rank()], Y[0, hvd.rank()])
    assert_close(own.get_weights(), [-RATE * gradient / (2 if scaled else 1)])


@pytest.mark.usefixtures("on_tf_keras")
def test_the_sparse_gradients_of_an_embedding_are_averaged():
    model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(4, 1)])
    model.set_weights([np.zeros((4, 1), "float32")])
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(1.0)), "mse")
    model.train_on_batch(np.array([[1, 1], [1, 2]][hvd.rank()]), np.ones((2, 1), "float32"))
    assert_trained(model, [[[0], [1.5], [0.5], [0]]])


@pytest.mark.parametrize(
    ("nesting", "passes"),
    [
        ("by compile", 1),
        ("outside", 2),
        pytest.param("inside", 1, marks=pytest.mark.slow),
        pytest.param("by compile", 2, marks=pytest.mark.slow),
    ],
)
@pytest.mark.usefixtures("on_keras")
def test_an_overflow_on_one_rank_makes_all_skip_the_update(nesting, passes):
    def scaled(optimizer):
        return keras.mixed_precision.LossScaleOptimizer(optimizer, initial_scale=64.0)

    def distributed(optimizer):
        return hvd.DistributedOptimizer(optimizer, backward_passes_per_step=passes)

    x = X.copy()
    x[2, 1, 0, 0] = np.inf
    if nesting == "by compile":
        with mixed_float16():
            model = make_model(distributed(sgd()))
        set_initial_scale(model.optimizer, 64.0)
    else:
        model = make_model(
            scaled(distributed(sgd())) if nesting == "outside" else distributed(scaled(sgd()))
        )
    fit(model, x=x)
    kept = [0, 1, 3, 4, 5] if passes == 1 else IN_PAIRS[::2]
    assert_trained(model, descend(kept, factor=passes), 2e-2 if nesting == "by compile" else 1e-5)
    scale = model.optimizer.loss_scale if IS_KERAS_2 else model.optimizer.dynamic_scale
    assert allgather_object(float(scale.numpy())) == [32, 32]


def set_initial_scale(optimizer, scale):
    if IS_KERAS_2:
        optimizer._loss_scale.current_loss_scale.assign(scale)
    else:
        optimizer.initial_scale = scale


@pytest.mark.skipif(not HAS_XLA, reason="XLA needs TensorFlow 2.13")
@pytest.mark.usefixtures("on_tf_keras")
@pytest.mark.parametrize("is_elastic", "01")
def test_under_xla_the_optimizer_sees_each_slice_as_in_one_process(is_elastic):
    def train(words, wrap):
        layer = keras.layers.Embedding(4, 20_000, embeddings_initializer="ones")
        model = keras.Sequential([keras.Input((), dtype="int32"), layer])
        model.compile(wrap(keras.optimizers.Adagrad(0.5)), lambda _, y: y[:, 0], jit_compile=True)
        with util.env(HOROVOD_ELASTIC=is_elastic):
            model.train_on_batch(np.array(words), np.zeros(len(words)))
        return model

    shares = [1, 1, 3], [1, 2, 3]
    model = train(shares[hvd.rank()], hvd.DistributedOptimizer)
    assert_trained(model, train(shares[0] + shares[1], lambda plain: plain).get_weights())
    with pytest.raises(tf.errors.OpError, match="less than half as many rows"):
        train([[1], [2] * 200][hvd.rank()], hvd.DistributedOptimizer)


@pytest.mark.usefixtures("on_one_keras")
def test_a_forgotten_wrapper_gets_a_warning():
    with our_warnings() as texts:
        fit(make_model(sgd()), broadcasting(), steps=slice(2))
    assert len(texts) == 1
    assert "optimizer is not distributed" in texts[0]
