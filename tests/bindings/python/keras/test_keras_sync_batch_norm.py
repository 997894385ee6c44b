"""SyncBatchNormalization equals Keras's own layer on the combined batch."""

import numpy as np
import pytest
from keras_stack import KERAS_VERSION, hvd, hvd_tf, keras, slow_with_xla, tf
from keras_training import FEATURES, assert_close, assert_trained, fit, fit_alone, own_path, sgd

pytestmark = pytest.mark.usefixtures("on_tf_keras")


def run(layer, inputs, weights, mask):
    inputs = tf.constant(inputs)
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = layer(
            inputs, training=True, **({} if mask is None else {"mask": tf.constant(mask)})
        )
        loss = tf.reduce_sum(outputs * weights)
    return outputs.numpy(), tape.gradient(loss, inputs).numpy()


@pytest.mark.parametrize(("cut", "is_masked"), [(2, False), (0, False), (3, True)])
def test_batches_of_any_size_are_normalized_as_one(cut, is_masked):
    random = np.random.default_rng(0)
    inputs, weights = random.normal(3, 2, (2, 7, 5, 4)).astype("float32")
    mask = random.random((7, 5)) < 0.7 if is_masked and KERAS_VERSION >= (2, 12) else None
    own = [slice(cut), slice(cut, None)][hvd.rank()]
    layer, plain = hvd_tf.SyncBatchNormalization(), keras.layers.BatchNormalization()
    results = run(layer, inputs[own], weights[own], None if mask is None else mask[own])
    assert_close(results, [each[own] for each in run(plain, inputs, weights, mask)], 1e-4)
    assert_trained(layer, plain.get_weights())


def test_a_large_mean_does_not_swallow_the_variance():
    layer = hvd_tf.SyncBatchNormalization(momentum=0.0)
    layer(tf.constant([[1e4], [1e4 + 1]]) + 2 * hvd.rank(), training=True)
    assert_close([layer.moving_variance.numpy()], [[1.25]])


@pytest.mark.parametrize("jit_compile", [False, slow_with_xla(True)])
def test_a_model_with_two_such_layers_is_trained_saved_and_loaded(tmp_path, jit_compile):
    def make(layer, optimizer, **options):
        dense = keras.layers.Dense(1, kernel_initializer="ones")
        model = keras.Sequential([keras.Input((FEATURES,)), layer(), dense, layer()])
        model.compile(optimizer, "mse", **options)
        return model

    optimizer = hvd.DistributedOptimizer(sgd())
    model = make(hvd_tf.SyncBatchNormalization, optimizer, jit_compile=jit_compile)
    fit(model)
    model.save(own_path(tmp_path, "model.keras"))
    loaded = hvd.load_model(own_path(tmp_path, "model.keras"))
    assert_trained(loaded, fit_alone(make(keras.layers.BatchNormalization, sgd())), 1e-4)
    assert isinstance(loaded.layers[0], hvd_tf.SyncBatchNormalization)
    assert loaded.layers[0].name.startswith("sync_batch_normalization")


def test_it_has_no_fused_form():
    for fused in (True, None):
        with pytest.raises(ValueError, match="fused=False"):
            hvd_tf.SyncBatchNormalization(fused=fused)
