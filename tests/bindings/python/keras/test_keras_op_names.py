"""Collectives in a layer match, whatever names Keras has given the layers on each rank."""

import numpy as np
import pytest
from keras_stack import hvd, hvd_tf, keras, slow_with_xla, tf

pytestmark = pytest.mark.usefixtures("on_tf_keras")


def make_model(form):
    def total(inputs):
        return hvd_tf.allreduce(inputs * 2, op=hvd.Sum)

    def in_a_branch(inputs):
        return tf.cond(tf.reduce_sum(inputs) > 0, lambda: total(inputs), lambda: inputs)

    class Summing(keras.layers.Layer):
        def call(self, inputs):
            return (in_a_branch if form == "branch" else total)(inputs)

    if form == "tf.function":
        Summing.call = tf.function(Summing.call, autograph=False)
    own = f"of_rank_{hvd.rank()}"
    inputs = keras.Input((1,), 1)
    first, second = Summing(name=f"first_{own}"), Summing(name=f"second_{own}")
    # The two paths may run in either order, and have the same shapes.
    return keras.Model(inputs, [first(inputs), second(first(inputs * 3))], name=f"model_{own}")


@pytest.mark.parametrize("form", ["plain", "branch", "tf.function", slow_with_xla("xla")])
def test_an_allreduce_in_a_layer_and_its_gradient(form):
    model = make_model(form)

    @tf.function(autograph=False, jit_compile=form == "xla")
    def step(inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = model(inputs)
        return *outputs, tape.gradient(outputs, inputs)

    results = step(tf.constant([[hvd.rank() + 1.0]]))
    assert np.ravel(results).tolist() == [6, 72, 4 + 48]


def test_only_the_ops_in_layers_leave_their_scope():
    layer = keras.layers.Lambda(lambda inputs: hvd_tf.allgather(inputs, name="inner"))

    @tf.function(autograph=False)
    def step(inputs):
        with tf.name_scope("outer"):
            return hvd_tf.allreduce(layer(layer(inputs)), name="sum")

    graph = step.get_concrete_function(tf.ones((1, 1))).graph
    assert [op.name for op in graph.get_operations() if op.type.startswith("HorovodAll")] == [
        "HorovodLayer/inner/inner",
        "HorovodLayer/inner_1/inner_1",
        "outer/sum",
    ]
