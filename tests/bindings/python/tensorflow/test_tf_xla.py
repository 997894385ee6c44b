"""Functions with jit_compile=True."""

import pytest
import tensorflow as tf
from numpy.testing import assert_allclose
from tf_modes import adasum, evaluate, registered, sample, samples, v1

import horovod.tensorflow as hvd


def compiled(function):
    return tf.function(function, autograph=False, jit_compile=True)


def test_allreduce_works_with_any_op_type_and_layout(on_two_ranks):
    def build():
        own = tf.constant(sample(hvd.rank()))
        slices = tf.IndexedSlices(own, tf.constant([2, hvd.rank()]), tf.constant([3, 3]))
        return [
            hvd.allreduce(tf.transpose(own) if hvd.rank() else tf.constant(sample(0).T), name="x"),
            hvd.allreduce(own, op=hvd.Adasum),
            tf.convert_to_tensor(hvd.allreduce(slices, op=hvd.Sum)),
            *hvd.grouped_allreduce(
                [own, tf.constant(hvd.rank()), own[:0]], op=hvd.Max, postscale_factor=3
            ),
        ]

    average, combined, dense, largest, whole, empty = evaluate("xla", build)
    assert_allclose(average, samples().mean(0).T)
    assert_allclose(combined, adasum(*samples()))
    assert_allclose(dense, [sample(0)[1], sample(1)[1], samples().sum(0)[0]])
    assert_allclose(largest, 3 * samples().max(0))
    assert (whole, empty.shape) == (3, (0, 3))


def test_a_compiled_function_reduces_at_every_call_and_is_traced_once(on_three_ranks):
    with registered([0, 2]) as ends:
        step = compiled(lambda value: hvd.allreduce(value, op=hvd.Sum, process_set=ends))
        for value in range(3 if ends.included() else 0):
            assert step(tf.constant(value + hvd.rank())) == 2 * value + 2
            assert step.experimental_get_tracing_count() == 1


def test_calls_keep_their_order_across_functions_loops_and_branches(on_two_ranks):
    """The ranks' inputs become ready in opposite orders, and one rank ignores the last result."""
    inner = tf.function(lambda value: hvd.allreduce(value, op=hvd.Sum), autograph=False)

    def late(value, weights):
        return value + 0 * tf.reduce_max(weights @ weights @ weights)

    @compiled
    def step(weights):
        inputs = [tf.fill([4096], float(index)) for index in range(6)]
        inputs[5 * hvd.rank()] = late(inputs[5 * hvd.rank()], weights)
        totals = [inner(each)[0] for each in inputs]
        looped = tf.while_loop(lambda each: each[0] < 9, lambda each: [inner(each)], [inputs[1]])
        chosen = tf.cond(weights[0, 0] > 0, lambda: inner(inputs[2]), lambda: inputs[0])
        last = inner(inputs[3])
        return [*totals, looped[0][0], chosen[0], (last if hvd.rank() else inputs[0])[0]]

    for _ in range(10):
        assert step(tf.ones((256, 256))) == [0, 2, 4, 6, 8, 10, 16, 4, 6 * hvd.rank()]


def test_a_tape_outside_differentiates_a_compiled_function(on_two_ranks):
    own = tf.Variable(hvd.rank() + 1.0)
    with tf.GradientTape() as tape:
        total = compiled(lambda value: hvd.allreduce(value * value, op=hvd.Sum))(own)
    assert (total, tape.gradient(total, own)) == (5, 4 * own)


def test_other_ops_say_what_to_do(on_two_ranks):
    variable = tf.Variable([1.0, 2.0])
    for call in (
        lambda: hvd.allgather(variable),
        lambda: hvd.broadcast(variable, 0),
        lambda: hvd.broadcast_variables([variable], 0, inplace=True),
        lambda: hvd.alltoall(variable),
        lambda: hvd.reducescatter(variable),
        hvd.size_op,
        hvd.join,
    ):
        with pytest.raises(NotImplementedError, match=r"cannot be compiled.*jit_compile=False"):
            compiled(call)()


def test_a_shape_must_be_known(on_two_ranks):
    with pytest.raises(ValueError, match=r"tf\.ensure_shape"):
        compiled(hvd.allreduce).get_concrete_function(tf.TensorSpec([None]))


def test_an_error_leaves_the_compiled_function_and_the_job_goes_on(on_two_ranks):
    step = compiled(lambda value: hvd.allreduce(value, op=hvd.Sum))
    with pytest.raises(tf.errors.OpError, match="Mismatched ALLREDUCE tensor shapes"):
        step(tf.ones([[2, 3], [3, 2]][hvd.rank()]))
    assert step(tf.constant(1.0)) == 2


def test_automatic_clustering_leaves_our_ops_outside(on_two_ranks):
    tf.config.optimizer.set_jit("autoclustering")
    try:
        gathered = evaluate("function", lambda: 2 * hvd.allgather(tf.exp([0.0]) + hvd.rank()) + 1)
    finally:
        tf.config.optimizer.set_jit(False)
    assert gathered.tolist() == [3, 5]


@pytest.mark.parametrize("choice", ["all", "masked", "unique"])
def test_clipped_slices_of_any_number_are_summed_once(on_two_ranks, choice):
    choose = {
        "all": lambda words: words,
        "masked": lambda words: tf.boolean_mask(words, words > 0),
        "unique": lambda words: tf.unique(words)[0],
    }[choice]
    table, descent = tf.Variable(tf.zeros((3, 2))), v1.train.GradientDescentOptimizer(1)
    optimizer = hvd.DistributedOptimizer(descent, op=hvd.Sum)

    @compiled
    def step(words):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(table, choose(words)))
        gradient = hvd.DistributedGradientTape(tape, op=hvd.Sum).gradient(loss, table)
        optimizer.apply_gradients([(tf.clip_by_value(gradient, -0.5, 0.5), table)])

    step(tf.constant([[0, 1] * 20, [1] + [2] * 40][hvd.rank()]))
    counts = {"all": [20, 21, 40], "masked": [0, 21, 40], "unique": [1, 2, 1]}[choice]
    assert table.numpy().tolist() == [[-0.5 * count] * 2 for count in counts]
