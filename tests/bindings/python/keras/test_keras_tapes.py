"""Loops of the user's own on TensorFlow: however gradients come, they are reduced exactly once."""

import numpy as np
import pytest
from keras_stack import hvd, hvd_tf, hvd_tf_keras, keras, tf
from keras_training import (
    IN_PAIRS,
    STEPS,
    CountingCompressor,
    X,
    Y,
    assert_close,
    assert_trained,
    descend,
    gradients_of,
    initial_weights,
    make_model,
    reports,
    sgd,
)

pytestmark = pytest.mark.usefixtures("on_tf_keras")


def loss_of(model, x, y):
    return tf.reduce_mean(tf.square(model(x) - y))


def train(model, optimizer, compiled, wrap=lambda tape: tape, change=lambda gradient: gradient):
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = loss_of(model, x, y)
        gradients = wrap(tape).gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(map(change, gradients), model.trainable_variables))

    step = tf.function(step) if compiled else step
    for x, y in zip(X[:, hvd.rank()], Y[:, hvd.rank()]):
        step(x, y)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "function"])
@pytest.mark.parametrize("tape", ["plain", "distributed", "distributed and changed"])
def test_a_sum_is_taken_once_with_any_tape(tape, compiled):
    model, options = make_model(), {}
    if tape != "plain":
        options["wrap"] = lambda tape: hvd_tf.DistributedGradientTape(tape, op=hvd.Sum)
    if tape == "distributed and changed":
        options["change"] = lambda gradient: tf.clip_by_value(gradient, -1e3, 1e3)
    train(model, hvd_tf_keras.DistributedOptimizer(sgd(), op=hvd.Sum), compiled, **options)
    assert_trained(model, descend(factor=2))


def test_the_gradients_of_a_distributed_tape_do_not_travel_again():
    model, compression = make_model(), CountingCompressor()
    optimizer = hvd.DistributedOptimizer(sgd(), compression=compression)
    train(model, optimizer, False, hvd_tf.DistributedGradientTape)
    assert_trained(model, descend())
    assert compression.count == 0


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "function"])
def test_accumulated_gradients_of_a_distributed_tape_are_not_summed_again(compiled):
    model = make_model()
    optimizer = hvd_tf.DistributedOptimizer(sgd(), op=hvd.Sum, backward_passes_per_step=2)
    train(model, optimizer, compiled, lambda tape: hvd_tf.DistributedGradientTape(tape, op=hvd.Sum))
    assert_trained(model, descend(IN_PAIRS, factor=4))
    assert optimizer.iterations.numpy() == STEPS


def test_the_semi_private_methods_return_reduced_gradients():
    model, optimizer = make_model(), hvd.DistributedOptimizer(sgd(), op=hvd.Sum)
    x, y, variables = X[0, hvd.rank()], Y[0, hvd.rank()], model.trainable_variables
    own = [tf.constant(each) for each in gradients_of(initial_weights(), x, y)]
    expected = [2 * each for each in gradients_of(initial_weights(), X[0], Y[0])]
    assert_close(optimizer._allreduce(own, variables), expected)
    pairs = optimizer._compute_gradients(lambda: loss_of(model, x, y), variables)
    assert_close([gradient for gradient, _ in pairs], expected)
    optimizer.apply_gradients(pairs)
    assert_trained(model, descend([0], factor=2))


def test_accumulation_takes_sparse_gradients_only_as_dense_ones():
    def apply_twice(**options):
        optimizer = hvd.DistributedOptimizer(
            keras.optimizers.SGD(1.0), backward_passes_per_step=2, **options
        )
        for _ in range(2):
            gradient = tf.IndexedSlices(
                tf.ones((1, 1)), tf.constant([hvd.rank()]), tf.constant([3, 1])
            )
            optimizer.apply_gradients([(gradient, variable)])

    variable = tf.Variable(np.zeros((3, 1), "float32"))
    with pytest.raises(ValueError, match="sparse_as_dense=True"):
        apply_twice()
    apply_twice(sparse_as_dense=True)
    assert variable.numpy().tolist() == [[-1], [-1], [0]]


def test_a_rank_that_joins_early_is_not_waited_for():
    variable, optimizer = tf.Variable([0.0]), hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))
    with reports() as texts:
        for steps in ([1, 4], [4, 4]):
            for _ in range(steps[hvd.rank()]):
                optimizer.apply_gradients([(tf.ones(1), variable)])
            hvd_tf.broadcast_variables([variable], int(hvd_tf.join()))
    assert (variable.numpy().tolist(), texts) == ([-6.5], [])


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "function"])
def test_a_weight_that_the_later_updates_do_not_use_stops_decaying(compiled):
    def step(gradients):
        optimizer.apply_gradients(zip(gradients, weights))

    weights, one = [tf.Variable([1.0]), tf.Variable([1.0])], tf.ones(1)
    plain = keras.optimizers.SGD(1.0, momentum=0.5)
    optimizer = hvd.DistributedOptimizer(plain, backward_passes_per_step=2)
    step = tf.function(step) if compiled else step
    for gradients in [one, one], [one, None], [one, None], [one, None]:
        step(gradients)
    assert [each.numpy().item() for each in weights] == [1 - 2 - 3, 1 - 1]


def test_a_function_that_is_assigned_to_apply_gradients_gets_reduced_gradients():
    def replacement(pairs):
        seen.extend(gradient.numpy().item() for gradient, _ in pairs)
        return original(pairs)

    weight, seen = tf.Variable([0.0]), []
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), op=hvd.Sum)
    original, optimizer.apply_gradients = optimizer.apply_gradients, replacement
    optimizer.apply_gradients([(tf.constant([hvd.rank() + 1.0]), weight)])
    optimizer.apply_gradients = original
    optimizer.apply_gradients([(tf.constant([hvd.rank() + 1.0]), weight)])
    assert (seen, weight.numpy().tolist()) == ([3], [-6])
