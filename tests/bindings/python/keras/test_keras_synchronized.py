"""Keras's own synchronized BatchNormalization equals the plain layer on the combined batch."""

import numpy as np
import pytest
from keras_stack import IS_KERAS_2, KERAS_VERSION, hvd, jax, keras, slow_with_xla, tf, torch
from keras_training import FEATURES, assert_close, assert_trained, fit, fit_alone, own_path, sgd

HAS_ARGUMENT = KERAS_VERSION >= (2, 12)


def synchronized(**options):
    if HAS_ARGUMENT:
        return keras.layers.BatchNormalization(synchronized=True, **options)
    return keras.layers.experimental.SyncBatchNormalization(**options)


def run(layer, inputs, weights, mask=None):
    """The outputs in training, and the gradient of their weighted sum."""
    convert = tf.constant if IS_KERAS_2 else keras.ops.convert_to_tensor
    inputs, weights = convert(inputs), convert(weights)
    options = {"training": True} if mask is None else {"training": True, "mask": convert(mask)}
    layer.build(inputs.shape)
    if keras.backend.backend() == "tensorflow":
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = layer(inputs, **options)
        return outputs.numpy(), tape.gradient(outputs, inputs, weights).numpy()
    if keras.backend.backend() == "torch":
        outputs = layer(inputs.requires_grad_(), **options)
        return outputs.detach().numpy(), torch.autograd.grad(outputs, inputs, weights)[0].numpy()

    def forward(inputs):
        with keras.StatelessScope():
            return layer(inputs, **options)

    def both(inputs):
        outputs, backward = jax.vjp(forward, inputs)
        return outputs, *backward(weights)

    return list(map(np.asarray, jax.jit(both)(inputs)))


@pytest.mark.usefixtures("on_keras")
@pytest.mark.parametrize(("cut", "is_masked"), [(0, False), (3, True)])
def test_batches_of_any_size_are_normalized_as_one(cut, is_masked):
    random = np.random.default_rng(0)
    inputs, weights = random.normal(3, 2, (2, 7, 5, 4)).astype("float32")
    mask = random.random((7, 5)) < 0.7 if is_masked and HAS_ARGUMENT else None
    own = [slice(cut), slice(cut, None)][hvd.rank()]
    results = run(synchronized(), inputs[own], weights[own], None if mask is None else mask[own])
    expected = run(keras.layers.BatchNormalization(), inputs, weights, mask)
    assert_close(results, [each[own] for each in expected], 1e-4)


@pytest.mark.usefixtures("on_keras")
def test_a_rank_that_has_joined_adds_nothing_and_a_symbolic_call_sends_nothing():
    class Training(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.normalize = synchronized()

        def call(self, inputs):
            return self.normalize(inputs, training=True)

    inputs, weights = np.random.default_rng(0).normal(3, 2, (2, 7, 5, 4)).astype("float32")
    if hvd.rank() == 0:
        assert tuple(Training()(keras.Input((4,))).shape) == (None, 4)
    assert hvd.allgather_object(hvd.rank()) == [0, 1]
    if hvd.rank() == 0:
        expected = run(keras.layers.BatchNormalization(), inputs, weights)
        assert_close(run(synchronized(), inputs, weights), expected, 1e-4)
    assert hvd.join() == 0


def make(layer, optimizer, **options):
    dense = keras.layers.Dense(2, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((FEATURES,)), layer(), dense, layer()])
    model.compile(optimizer, "mse", **options)
    return model


@pytest.mark.usefixtures("on_quickest_keras")
@pytest.mark.parametrize("jit_compile", [False, slow_with_xla(True)])
def test_fit_equals_one_process(jit_compile):
    model = make(synchronized, hvd.DistributedOptimizer(sgd()), jit_compile=jit_compile)
    fit(model)
    assert_trained(model, fit_alone(make(keras.layers.BatchNormalization, sgd())), 1e-4)


@pytest.mark.usefixtures("on_tf_keras")
def test_in_a_strategy_the_layer_is_left_to_keras():
    strategy = tf.distribute.OneDeviceStrategy("/cpu:0")
    with strategy.scope():
        layer = synchronized(epsilon=1e-9)
        layer.build((2, 1))
    inputs = tf.constant([[0.0], [2.0]]) + 9 * hvd.rank()
    assert_close([strategy.run(lambda: layer(inputs, training=True))], [[[-1], [1]]], 1e-4)


@pytest.mark.skipif(not IS_KERAS_2, reason="Keras 3 exports only inference")
@pytest.mark.usefixtures("on_tf_keras")
def test_a_saved_model_with_the_experimental_layer_needs_no_horovod(tmp_path):
    layer = keras.layers.experimental.SyncBatchNormalization(momentum=0.0)
    model = keras.Sequential([keras.Input((1,)), layer])
    model(tf.constant([[2.0 * hvd.rank()]]), training=True)
    assert_close([layer.moving_mean.numpy(), layer.moving_variance.numpy()], [[1], [1]])
    model.save(own_path(tmp_path, "model"))
    with open(own_path(tmp_path, "model/saved_model.pb"), "rb") as file:
        assert b"Horovod" not in file.read()
