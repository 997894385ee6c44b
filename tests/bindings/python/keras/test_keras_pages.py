"""The snippets of the guides to TensorFlow and Keras, among the names that they assume."""

from doc_snippets import run_on_ranks, snippets

SETTING = """
import os, numpy, tensorflow as tf
from horovod.tensorflow import allgather_object
from tensorflow import keras

rank = int(os.environ["HOROVOD_RANK"])
keras.utils.set_random_seed(rank)
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
rows = tf.random.normal((8, 3)), tf.random.normal((8, 1))
batches = tf.data.Dataset.from_tensor_slices(rows).batch(4)
loss = loss_of = keras.losses.MeanSquaredError()
optimizer, Mine, epochs = keras.optimizers.SGD(), type("Mine", (keras.optimizers.SGD,), {}), 2
"""
RANKS_AGREE = """
first, second = allgather_object(model.get_weights()[0])
assert numpy.array_equal(first, second), (first, second)
"""


def test_the_tape(tmp_path):
    (tape,) = snippets("guides/tensorflow.md", "python")
    after = "step(*rows); assert optimizer.iterations == 1"
    run_on_ranks(tmp_path, SETTING, tape, after, RANKS_AGREE)


def test_fit_then_loading_then_an_elastic_fit(tmp_path):
    fit, loading, elastic = snippets("guides/keras.md", "python")
    saving = "os.mkdir(str(rank)); os.chdir(str(rank)); model.save('model.keras')"
    pieces = "share_of_data = batches", fit, RANKS_AGREE, saving, loading
    pieces += "share_of_data = lambda: batches", elastic, RANKS_AGREE
    assert "Epoch 2/2" in run_on_ranks(tmp_path, SETTING, *pieces)
