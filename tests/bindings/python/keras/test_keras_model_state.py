"""The broadcast and the elastic state carry whatever a checkpoint would hold."""

import importlib.util
import pathlib

import numpy as np
import pytest
from keras_stack import IS_KERAS_2, hvd, hvd_tf, keras, tf
from keras_training import (
    FEATURES,
    MOMENTUM,
    RATE,
    X,
    Y,
    assert_close,
    assert_trained,
    broadcasting,
    descend,
    fit,
    make_model,
    rows,
    sgd,
    values_of,
)

from horovod.common.exceptions import HorovodInternalError
from horovod.common.objects import allgather_object

WORDS = [["ant", "bee", "cat", "dog"], ["dog", "eel"]]


def broadcast_model(model, root_rank=0, **options):
    from horovod._keras import model_state

    model_state.broadcast_model(model, root_rank, **options)


def numbers(value):
    return np.asarray(value.detach() if hasattr(value, "detach") else value).tolist()


@pytest.mark.usefixtures("on_keras")
def test_functions_that_were_traced_compute_with_the_roots_statistics():
    learned = keras.layers.Normalization()
    given = keras.layers.Normalization(mean=hvd.rank() + 1.0, variance=4.0)
    model = keras.Sequential([keras.Input((FEATURES,)), learned, given])
    data = rows(X) * 3 + 5
    if hvd.rank() == 0:
        learned.adapt(data)
    model.predict(data, len(data), verbose=0)
    broadcast_model(model)
    expected = ((data - data.mean(0)) / data.std(0) - 1) / 2
    assert_close([model.predict(data, len(data), verbose=0)], [expected])
    function = model.predict_function
    broadcast_model(model)
    assert model.predict_function is function


@pytest.mark.usefixtures("on_quickest_keras")
def test_fit_uses_the_roots_statistics_in_a_layer_that_only_the_root_has_built():
    class Normalizing(keras.Model):
        def __init__(self):
            super().__init__()
            self.normalize, self.linear = keras.layers.Normalization(), make_model()

        def call(self, inputs):
            return self.linear(self.normalize(inputs))

    model = Normalizing()
    if hvd.rank() == 0:
        model.normalize.adapt(np.repeat([[1.0], [5.0]], FEATURES, 1))
    model.compile(hvd.DistributedOptimizer(sgd()), "mse")
    fit(model, broadcasting(), x=2 * X + 3)
    assert_trained(model.linear, descend())


@pytest.mark.usefixtures("on_tf_keras")
def test_a_method_that_is_a_tf_function_is_traced_again():
    class Bucketing(keras.Model):
        def __init__(self):
            super().__init__()
            self.buckets = keras.layers.Discretization([[0.0, 1.0], [9.0]][hvd.rank()])

        @tf.function
        def call(self, inputs):
            return self.buckets(inputs)

    model, inputs = Bucketing(), tf.constant([-1.0, 0.5, 2.0])
    model(inputs)
    broadcast_model(model)
    assert numbers(model(inputs)) == [0, 1, 2]


@pytest.mark.usefixtures("on_tf_keras")
@pytest.mark.parametrize("is_adapted", [False, True])
def test_lookup_layers_get_the_roots_vocabulary_of_any_length(is_adapted):
    def make(rank):
        words, texts = WORDS[rank], [" ".join(WORDS[rank][:end]) for end in (1, 2, 4)]
        kinds = [
            (keras.layers.StringLookup, {"output_mode": "multi_hot"}, words),
            (keras.layers.IntegerLookup, {}, [7, 3, 5][rank:]),
            (keras.layers.TextVectorization, {}, words),
        ]
        layers = [
            kind(**options, vocabulary=None if is_adapted else data)
            for kind, options, data in kinds
        ]
        for layer, (_, _, data) in zip(layers, kinds if is_adapted else ()):
            layer.adapt(np.array(data))
        layers += [keras.layers.TextVectorization(output_mode="tf_idf")]
        layers += [keras.layers.Discretization(num_bins=3)]
        layers[3].adapt(texts)
        layers[4].adapt(np.arange(9.0) * (1 + 9 * rank))
        types = "string", "int64", "string", "string", "float32"
        inputs = [keras.Input((1,), dtype=each) for each in types]
        return keras.Model(inputs, [layer(each) for layer, each in zip(layers, inputs)])

    text = [["bee dog eel"], ["ant cat ant"]]
    batch = [[["bee"], ["eel"]], np.array([[7], [5]]), text, text, [[1.0], [7.0]]]
    batch = list(map(tf.constant, batch))
    model = make(hvd.rank())
    model.predict_on_batch(batch)
    broadcast_model(model)
    assert_close(model.predict_on_batch(batch), values_of(make(0)(batch)))


@pytest.mark.usefixtures("on_tf_keras")
def test_a_vocabulary_that_cannot_arrive_is_refused_on_every_rank():
    def make(lookup, *more):
        return keras.Sequential([keras.Input((1,), dtype="string"), lookup, *more])

    lookup = keras.layers.StringLookup(vocabulary=WORDS[hvd.rank()])
    with pytest.raises(HorovodInternalError, match=r"\(3, 2\).*vocabularies of one size"):
        broadcast_model(make(lookup, keras.layers.Embedding(lookup.vocabulary_size(), 2)))
    lookup = keras.layers.StringLookup(5 - 2 * hvd.rank(), vocabulary=WORDS[hvd.rank()])
    with pytest.raises(HorovodInternalError, match="a layer of rank 1 refuses"):
        broadcast_model(make(lookup))


@pytest.mark.usefixtures("on_one_keras")
def test_what_a_layer_saves_by_its_own_methods_arrives():
    class Labelled(keras.layers.Layer):
        def call(self, inputs):
            return inputs * self.scale

        def save_own_variables(self, store):
            store["scale"] = self.scale

        def load_own_variables(self, store):
            self.scale = float(store["scale"][...])

        def save_assets(self, folder):
            pathlib.Path(folder, "label").write_text(self.label)

        def load_assets(self, folder):
            self.label = pathlib.Path(folder, "label").read_text()

    layer = Labelled()
    layer.scale, layer.label = hvd.rank() + 2.0, f"of rank {hvd.rank()}"
    broadcast_model(keras.Sequential([keras.Input((1,)), layer]), 1)
    assert (layer.scale, layer.label) == (3, "of rank 1")


def make_pair():
    """A model of two linear ones, with an optimizer for each in an attribute."""
    model = keras.Sequential([make_model(seed=hvd.rank()), keras.layers.Dense(2)])
    model.build((None, FEATURES))
    adagrad = keras.optimizers.Adagrad(initial_accumulator_value=0.25)
    model.trainers = {"first": [keras.optimizers.Adam()]}
    model.layers[1].trainer = adagrad
    return model, [model.trainers["first"][0], adagrad]


def step_each(model, optimizers):
    convert = tf.constant if IS_KERAS_2 else keras.ops.convert_to_tensor
    for layer, optimizer in zip(model.layers, optimizers):
        weights = layer.trainable_weights
        optimizer.apply_gradients([(convert(np.ones(w.shape, "float32")), w) for w in weights])


def state_of(optimizer):
    variables = optimizer.variables
    return values_of(variables() if callable(variables) else variables)


@pytest.mark.usefixtures("on_quickest_keras")
def test_optimizers_in_attributes_are_built_and_sent():
    model, optimizers = make_pair()
    if hvd.rank() == 0:
        step_each(model, optimizers)
        model.layers[0].compile(sgd())  # The other rank has nothing in this place.
    expected = allgather_object([model.get_weights(), *map(state_of, optimizers)])[0]
    broadcast_model(model)
    for actual, wanted in zip([model.get_weights(), *map(state_of, optimizers)], expected):
        assert_close(actual, wanted, 0)


@pytest.mark.usefixtures("on_one_keras")
def test_restore_undoes_the_first_step_of_an_optimizer_in_an_attribute():
    model, optimizers = make_pair()
    state = hvd.elastic.KerasState(model)
    step_each(model, optimizers)
    expected = [*model.get_weights(), *state_of(optimizers[0]), *state_of(optimizers[1])]
    state.restore()
    step_each(model, optimizers)
    assert_close(
        [*model.get_weights(), *state_of(optimizers[0]), *state_of(optimizers[1])], expected
    )


@pytest.mark.usefixtures("on_one_keras")
def test_sync_and_restore_carry_the_state_of_layers():
    buckets = keras.layers.Discretization(num_bins=2)
    buckets.adapt(np.full(4, hvd.rank() + 1.0))
    state = hvd.elastic.KerasState(keras.Sequential([keras.Input((1,)), buckets]))
    state.sync()
    buckets.adapt(np.full(4, 9.0))
    state.restore()
    assert list(buckets.bin_boundaries) == [1]


@pytest.mark.skipif(
    IS_KERAS_2 and not importlib.util.find_spec("tensorflow_addons"), reason="No MultiOptimizer"
)
@pytest.mark.usefixtures("on_one_keras")
def test_the_parts_of_a_multi_optimizer_are_sent():
    model, parts = make_model(seed=hvd.rank()), [sgd(), sgd()]
    if IS_KERAS_2:
        addons = importlib.import_module("tensorflow_addons")
        parts[0] = getattr(keras.optimizers, "legacy", keras.optimizers).SGD(RATE, MOMENTUM)
        optimizer = addons.optimizers.MultiOptimizer([(parts[0], model.layers[1])])
    else:
        optimizer = keras.optimizers.MultiOptimizer(lambda each: parts[len(each.shape) - 1])
    model.compile(optimizer, "mse")
    if hvd.rank() == 0:
        fit(model, steps=slice(3))
    broadcast_model(model)
    model.fit(rows(X[3:, 0]), rows(Y[3:, 0]), X.shape[2], verbose=0, shuffle=False)
    assert_trained(model, descend(ranks=0))


@pytest.mark.usefixtures("on_tf_keras")
def test_variables_of_any_shape_and_type_are_sent_and_shards_are_not():
    rank, model = hvd.rank(), make_model()
    holder = type("Holder", (keras.layers.Layer,), {})()
    holder.unknown = tf.Variable(np.ones([2] * (rank + 1)), False, shape=tf.TensorShape(None))
    holder.growing = tf.Variable(tf.range(3 - rank), False, shape=[None])
    holder.text = tf.Variable(b"rank %d\0" % rank, False)
    holder.shard = shard = tf.Variable(tf.zeros(rank + 1), False)
    shard.__class__ = type("TrainableWrapper", (type(shard),), {})
    model = keras.Sequential([model, holder])
    model.built = True
    broadcast_model(model)
    variables = holder.unknown, holder.growing, holder.text, shard
    assert [np.asarray(each.numpy(), object).tolist() for each in variables] == [
        [1, 1],
        [0, 1, 2],
        b"rank 0\0",
        [0] * (rank + 1),
    ]


@pytest.mark.usefixtures("on_tf_keras")
def test_each_rank_keeps_its_metrics_and_recurrent_states():
    recurrent = keras.layers.SimpleRNN(1, stateful=True, kernel_initializer="ones")
    recurrent.seen = keras.metrics.Sum()
    model = keras.Sequential([keras.Input((1, 1), 1), recurrent])
    model(tf.fill((1, 1, 1), hvd.rank() + 1.0))
    recurrent.seen.update_state(hvd.rank() + 1.0)
    broadcast_model(model)
    kept = [recurrent.states[0].numpy().item(), float(recurrent.seen.result())]
    assert_close(kept, [np.tanh(hvd.rank() + 1), hvd.rank() + 1])


@pytest.mark.skipif(not IS_KERAS_2, reason="Keras 3 has no vocabulary among its weights")
@pytest.mark.usefixtures("on_tf_keras")
def test_broadcast_variables_carries_a_vocabulary():
    lookup = keras.layers.StringLookup()
    lookup.adapt(WORDS[hvd.rank()])
    hvd_tf.broadcast_variables(lookup.variables, 0)
    assert sorted(lookup.get_vocabulary()[1:]) == WORDS[0]
