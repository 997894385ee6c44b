"""DistributedGradientTape, against one process on the combined batch."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose
from tf_modes import evaluate, ops_of, registered, sample
from tf_network import Network, batch_of, combined_batch

import horovod.tensorflow as hvd


def record(*variables, **options):
    """A tape on which each variable has the gradient rank + 1, and its target."""
    with tf.GradientTape(**options) as tape:
        target = (hvd.rank() + 1) * tf.add_n(list(map(tf.reduce_sum, variables)))
    return tape, target


def train(network, batch, wrap, mode="eager"):
    def step(*inputs):
        with tf.GradientTape() as tape:
            loss = network.loss(*inputs)
        gradients = wrap(tape).gradient(loss, network.variables)
        for variable, gradient in zip(network.variables, gradients):
            variable.assign_sub(0.1 * tf.convert_to_tensor(gradient))

    if mode != "eager":
        step = tf.function(step, autograph=False, jit_compile=mode == "xla")
    for index in range(4):
        step(*batch(index))
    assert mode == "eager" or step.experimental_get_tracing_count() == 1
    return [each.numpy() for each in network.variables]


@pytest.mark.parametrize("mode", ["eager", "function", "xla"])
@pytest.mark.parametrize(
    "options",
    [{}, {"sparse_as_dense": True, "groups": 2}, {"gradient_predivide_factor": 4.0}],
    ids=["plain", "dense groups", "predivided"],
)
def test_training_equals_one_process_on_the_combined_batch(on_two_ranks, mode, options):
    network = Network(seed=hvd.rank())
    hvd.broadcast_variables(network.variables, 0)
    ours = train(network, batch_of, lambda tape: hvd.DistributedGradientTape(tape, **options), mode)
    for result, expected in zip(ours, train(Network(), combined_batch, lambda tape: tape)):
        assert_allclose(result, expected, rtol=1e-12)


def test_it_is_a_tape_of_the_same_class_with_the_same_recording(on_two_ranks):
    class OwnTape(tf.GradientTape):
        pass

    variable = tf.Variable(1.0)
    with OwnTape(persistent=True) as plain:
        target = variable * (hvd.rank() + 1)
    tape = hvd.DistributedGradientTape(plain, op=hvd.Sum)
    assert isinstance(tape, OwnTape)
    assert [each.gradient(target, [variable]) for each in (tape, plain, tape)] == [
        [3],
        [hvd.rank() + 1],
        [3],
    ]
    with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
        target = variable * (hvd.rank() + 1)
    assert tape.gradient(target, variable) == 1.5
    with pytest.raises(RuntimeError, match="non-persistent"):
        tape.gradient(target, variable)


def test_gradient_takes_all_that_the_plain_one_does(on_two_ranks):
    used, unused = tf.Variable(1.0), tf.Variable(1.0)
    plain, target = record(used, persistent=True)
    tape = hvd.DistributedGradientTape(plain)
    assert tape.gradient(target, {"a": [used], "b": unused}) == {"a": [1.5], "b": None}
    assert tape.gradient(target, [used, unused], tf.constant(2.0), "zero") == [3, 0]
    assert tape.gradient(target, [unused], unconnected_gradients="zero") == [0]
    assert tape.gradient(target, target) == 1


def test_slices_stay_slices_unless_they_are_to_be_dense(on_two_ranks):
    table = tf.Variable(tf.ones((3, 1)))
    with tf.GradientTape(persistent=True) as tape:
        target = tf.gather(table, [hvd.rank(), 2])
    sparse = hvd.DistributedGradientTape(tape, gradient_predivide_factor=2.0).gradient(
        target, table
    )
    dense = hvd.DistributedGradientTape(tape, sparse_as_dense=True).gradient(target, table)
    assert sparse.indices.numpy().tolist() == [0, 2, 1, 2]
    assert dense.numpy().tolist() == tf.convert_to_tensor(sparse).numpy().tolist()
    assert dense.numpy().tolist() == [[0.5], [0.5], [1]]


def test_compression_and_adasum_reach_the_reduction(on_two_ranks):
    variable = tf.Variable([1.0, 1.0])
    with tf.GradientTape(persistent=True) as tape:
        target = 1.001 * variable[hvd.rank()]
    compressed = hvd.DistributedGradientTape(tape, compression=hvd.Compression.fp16)
    assert compressed.gradient(target, variable).numpy().tolist() == [(1 + 2**-10) / 2] * 2
    orthogonal = hvd.DistributedGradientTape(tape, op=hvd.Adasum).gradient(target, variable)
    assert_allclose(orthogonal, [1.001, 1.001], rtol=1e-6)


def sizes_of_groups(variables, **options):
    def step():
        tape, target = record(*variables)
        return hvd.DistributedGradientTape(tape, **options).gradient(target, variables)

    step = tf.function(step, autograph=False)
    assert all(np.all(each == 1.5) for each in step())
    nodes = ops_of(step.get_concrete_function().graph)
    assert all(node.name.startswith("DistributedGradientTape_Allreduce/") for node in nodes)
    return sorted(node.attr["num_tensors"].i or len(node.attr["T"].list.type) for node in nodes)


def test_groups_are_counted_or_listed_and_match_by_identity(on_two_ranks):
    a, b, c, d, e = variables = [tf.Variable(1.0, name="same") for _ in range(5)]
    assert sizes_of_groups(variables, groups=2) == [2, 3]
    assert sizes_of_groups(variables, groups=[[e, a], [], [tf.Variable(0.0)], [c, b]]) == [1, 2, 2]
    with pytest.warns(DeprecationWarning, match="num_groups"):
        assert sizes_of_groups([a, d], num_groups=7) == [1, 1]


def test_small_gradients_share_an_op_and_large_ones_set_out_alone(on_two_ranks):
    variables = [tf.Variable(tf.ones(length)) for length in (1, 1, 1 << 20, 1 << 20, 1, 1)]
    assert sizes_of_groups(variables) == [1, 2, 3]


def test_generic_names_match_between_different_graphs(on_two_ranks):
    variable = tf.Variable(1.0)

    def build():
        with tf.name_scope(f"rank{hvd.rank()}"):
            plain, target = record(variable, persistent=True)
            tape = hvd.DistributedGradientTape(plain)
            gradients = [tape.gradient(target, variable, tf.constant(g), True) for g in (1.0, 2.0)]
        names = [node.name for node in ops_of(tf.compat.v1.get_default_graph())]
        assert names == ["step", "step_1"]
        return gradients

    assert evaluate("function", build) == [1.5, 3]


@pytest.mark.parametrize("mode", ["eager", "function", "xla"])
@pytest.mark.parametrize("scale", [True, False])
def test_local_sources_are_not_reduced(on_two_ranks, mode, scale):
    shared, own = tf.Variable(1.0), tf.Variable(1.0)

    def build():
        plain, target = record(shared, own)
        tape = hvd.DistributedGradientTape(plain, scale_local_gradients=scale)
        tape.register_local_source(own)
        (local,), (common,) = tape.get_local_and_global_gradients(target, [shared, own])
        assert local[0] is own
        assert common[0] is shared
        return local[1], common[1]

    assert evaluate(mode, build) == ((hvd.rank() + 1) / (2 if scale else 1), 1.5)


def test_the_weights_of_local_layers_are_not_reduced(on_two_ranks):
    layers = [tf.keras.layers.Dense(1, use_bias=False) for _ in range(2)]
    for local_layers in layers[1], layers[1:]:
        with tf.GradientTape() as plain:
            target = sum(layer(tf.fill((1, 1), hvd.rank() + 1.0)) for layer in layers)
        tape = hvd.PartialDistributedGradientTape(plain, local_layers=local_layers)
        gradients = tape.gradient(target, [layer.trainable_weights[0] for layer in layers])
        assert gradients == [1.5, (hvd.rank() + 1) / 2]
    with pytest.raises(ValueError, match="local_layers"):
        hvd.PartialDistributedGradientTape(tf.GradientTape(), local_layers=["dense"])


def test_gradients_pass_through_outside_the_set_and_in_a_set_of_one(on_three_ranks):
    variable = tf.Variable(sample(0, (1,)))
    for ranks, expected in ([0, 2], [4, 2, 4]), ([1], [1, 2, 3]):
        with registered(ranks) as process_set:
            plain, target = record(variable)
            tape = hvd.DistributedGradientTape(plain, op=hvd.Sum, process_set=process_set)
            assert tape.gradient(target, variable) == expected[hvd.rank()]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"gradient_predivide_factor": 2.0, "op": hvd.Sum}, "only with op=hvd.Average"),
        ({"groups": 0}, "positive integer or a list"),
        ({"groups": "all"}, "positive integer or a list"),
        ({"op": 17}, "op must be"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        hvd.DistributedGradientTape(tf.GradientTape(), **options)
    with pytest.raises(ValueError, match=words):
        hvd.DistributedOptimizer(tf.compat.v1.train.AdamOptimizer(), **options)


def test_a_tape_is_wrapped_only_once():
    with pytest.raises(ValueError, match="distributed already"):
        hvd.DistributedGradientTape(hvd.DistributedGradientTape(tf.GradientTape()))


@pytest.mark.parametrize("mode", ["eager", "function"])
def test_reduced_gradients_can_be_differentiated(on_two_ranks, mode):
    weights = [tf.Variable(2.0), tf.Variable(np.float64(2))]

    def build():
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                loss = (hvd.rank() + 1) * sum(tf.cast(each, tf.float32) ** 3 for each in weights)
            first = hvd.DistributedGradientTape(inner).gradient(loss, weights)
        return outer.gradient(first, weights)

    assert evaluate(mode, build) == [6 * 2 * (hvd.rank() + 1)] * 2
