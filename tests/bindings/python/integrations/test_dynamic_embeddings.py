"""The dynamic embeddings of tensorflow-recommenders-addons, which replaces optimizers' methods."""

import numpy as np
import pytest
from own_job import clean_environment
from shared_job import SharedJob

WORDS = np.random.default_rng(0).integers(20, size=(3, 2, 4, 1))  # By step, rank and row.
TARGETS = np.random.default_rng(1).normal(size=WORDS.shape).astype("float32")


@pytest.fixture(scope="module")
def on_two_ranks():
    environment = clean_environment(TF_CPP_MIN_LOG_LEVEL="2", CUDA_VISIBLE_DEVICES="")
    job = SharedJob((2,), environment, module="horovod.tensorflow.keras")
    yield job
    job.finish()


@pytest.mark.parametrize("is_legacy", [True, False])
@pytest.mark.parametrize("broadcaster", ["ours", "theirs"])
def test_training_equals_one_process_with_a_plain_embedding(on_two_ranks, is_legacy, broadcaster):
    import tensorflow as tf
    from tensorflow_recommenders_addons import dynamic_embedding as de

    import horovod.tensorflow.keras as hvd

    keras = tf.keras

    def train(embedding, wrap, words, targets, callbacks):
        inputs = keras.Input((1,), dtype=tf.int64)
        dense = keras.layers.Dense(1, kernel_initializer="ones")
        model = keras.Model(inputs, dense(keras.layers.Flatten()(embedding(inputs))))
        model.compile(
            wrap((keras.optimizers.legacy if is_legacy else keras.optimizers).SGD(0.05)), "mse"
        )
        data = words.reshape(-1, 1), targets.reshape(-1, 1)
        model.fit(*data, words[0].size, 2, 0, callbacks, shuffle=False)
        return [*dense.get_weights(), model(np.arange(20)[:, None]).numpy()]

    sharded = de.keras.layers.HvdAllToAllEmbedding(
        embedding_size=2,
        initializer=keras.initializers.Ones(),
        devices=["/CPU:0"],
        name=f"table_{is_legacy}_{broadcaster}",
    )
    callback = {
        "ours": hvd.callbacks.BroadcastGlobalVariablesCallback,
        "theirs": de.keras.callbacks.DEHvdBroadcastGlobalVariablesCallback,
    }[broadcaster]
    results = train(
        sharded,
        lambda plain: de.DynamicEmbeddingOptimizer(hvd.DistributedOptimizer(plain)),
        WORDS[:, hvd.rank()],
        TARGETS[:, hvd.rank()],
        [callback(0)],
    )
    plain = keras.layers.Embedding(20, 2, embeddings_initializer="ones")
    for result, expected in zip(results, train(plain, lambda each: each, WORDS, TARGETS, [])):
        np.testing.assert_allclose(result, expected, atol=1e-5)
