"""A distributed tape and a wrapped optimizer together."""

import numpy as np
import pytest
import tensorflow as tf
from tf_modes import evaluate, v1

import horovod.tensorflow as hvd


class Pair:
    """Two weights whose gradients are rank + 1. The distributed tape keeps the second local."""

    def __init__(self):
        self.weights = [tf.Variable(0.0), tf.Variable(0.0)]
        self.optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1), op=hvd.Sum)

    def differentiate(self, is_distributed=True):
        with tf.GradientTape() as tape:
            loss = (hvd.rank() + 1) * tf.add_n(self.weights)
        if is_distributed:
            tape = hvd.DistributedGradientTape(tape, op=hvd.Sum, scale_local_gradients=False)
            tape.register_local_source(self.weights[1])
        return tape.gradient(loss, self.weights)

    def apply(self, gradients):
        self.optimizer.apply_gradients(zip(gradients, self.weights))
        return [each.read_value() for each in self.weights]


@pytest.mark.parametrize("mode", ["eager", "function", "xla"])
@pytest.mark.parametrize("is_changed", [False, True])
def test_they_reduce_once_and_a_plain_tape_afterwards_is_reduced_too(
    on_two_ranks, mode, is_changed
):
    pair = Pair()

    def step():
        return pair.apply([each * 1.0 if is_changed else each for each in pair.differentiate()])

    evaluate(mode, step)
    assert evaluate(mode, step) == [-6, -2 * (hvd.rank() + 1)]
    plain = evaluate(mode, lambda: pair.apply(pair.differentiate(False)))
    assert plain == [-9, -3 - 2 * (hvd.rank() + 1)]


def test_gradients_from_another_function_are_not_summed_again(on_two_ranks):
    pair = Pair()
    differentiate = tf.function(pair.differentiate, autograph=False)
    for _ in range(2):
        pair.apply(differentiate())
    assert pair.weights == [-6, -2 * (hvd.rank() + 1)]


@pytest.mark.parametrize("mode", ["eager", "function", "xla"])
@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("applied", ["reduced", "plain"])
def test_of_two_tapes_the_values_tell_whose_gradient_has_been_changed(
    on_two_ranks, mode, is_sparse, applied
):
    table = tf.Variable(tf.zeros((2, 1)))
    optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1), op=hvd.Sum)

    def step():
        # The ranks' gradients have the same sum and the same norm.
        with tf.GradientTape(persistent=True) as tape:
            loss = tf.gather(table, [hvd.rank()]) if is_sparse else table[hvd.rank()]
        gradients = {"plain": tape.gradient(loss, table)}
        gradients["reduced"] = hvd.DistributedGradientTape(tape, op=hvd.Sum).gradient(loss, table)
        optimizer.apply_gradients([(tf.clip_by_value(gradients[applied], -5, 5), table)])
        return table.read_value()

    assert evaluate(mode, step).tolist() == [[-1], [-1]]


def test_a_plain_tape_is_summed_even_if_the_ranks_have_the_same_gradient(on_two_ranks):
    weight = tf.Variable(0.0)
    with tf.GradientTape(persistent=True) as tape:
        loss = 2 * weight
    hvd.DistributedGradientTape(tape).gradient(loss, weight)
    optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1), op=hvd.Sum)
    optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])
    assert weight == -4


def test_a_function_with_a_plain_tape_is_not_misled_by_an_earlier_phase(on_two_ranks):
    pair = Pair()
    earlier_phase = tf.function(pair.differentiate, autograph=False)
    earlier_phase()
    assert evaluate("function", lambda: pair.apply(pair.differentiate(False))) == [-3, -3]


@pytest.mark.parametrize("mode", ["eager", "function"])
def test_a_norm_that_includes_local_gradients_leaves_shared_weights_alike(on_two_ranks, mode):
    pair = Pair()
    shared, own = evaluate(
        mode, lambda: pair.apply(tf.clip_by_global_norm(pair.differentiate(), 1)[0])
    )
    norms = np.hypot(3, [1, 2])
    assert shared == pytest.approx(-np.mean(3 / norms))
    assert own == pytest.approx(-(hvd.rank() + 1) / norms[hvd.rank()])


@pytest.mark.parametrize("is_distributed", [False, True])
def test_a_loss_that_is_weighed_by_a_reduced_gradient_still_needs_reducing(
    on_two_ranks, is_distributed
):
    pair = Pair()

    def step():
        weighing, _ = pair.differentiate()
        with tf.GradientTape() as tape:
            loss = weighing * (hvd.rank() + 1) * pair.weights[0]
        tape = hvd.DistributedGradientTape(tape, op=hvd.Sum) if is_distributed else tape
        return pair.apply(tape.gradient(loss, pair.weights[:1]))[0]

    assert evaluate("function", step) == -9


def test_two_changed_gradients_that_wait_for_their_updates_are_not_summed_again(on_two_ranks):
    pair = Pair()
    for gradients in [pair.differentiate(), pair.differentiate()]:
        pair.apply([each * 1.0 for each in gradients])
    assert pair.weights[0] == -6


def test_one_rank_may_trace_a_plain_step_again_after_a_distributed_tape(on_two_ranks):
    def step(inputs):
        with tf.GradientTape() as tape:
            loss = weight * tf.reduce_sum(inputs)
        optimizer.apply_gradients([(tf.minimum(tape.gradient(loss, weight), 9), weight)])

    weight, run = tf.Variable(0.0), tf.function(step, autograph=False)
    optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1))
    run(tf.ones(1))
    with tf.GradientTape() as probe:
        loss = 2 * weight
    hvd.DistributedGradientTape(probe).gradient(loss, weight)
    run(tf.ones(1 + hvd.rank()))
    assert weight == -2.5
