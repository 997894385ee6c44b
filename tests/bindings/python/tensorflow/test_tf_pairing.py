"""Ranks that have gradients for different variables, and ranks whose variables differ."""

import os
import time
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from tf_modes import evaluate, registered

import horovod.tensorflow as hvd
from horovod import _native
from horovod.common.array_replicas import ReplicaCheck
from horovod.common.exceptions import HorovodInternalError


def gradients_of(loss, variables, **options):
    with tf.GradientTape() as tape:
        target = loss()
    return hvd.DistributedGradientTape(tape, **options).gradient(target, variables)


def test_a_missing_gradient_counts_as_zeros_unless_all_ranks_lack_it(on_three_ranks):
    heads = [tf.Variable([1.0]) for _ in range(4)]
    *used, unused = gradients_of(lambda: (3 + 3 * hvd.rank()) * heads[hvd.rank()], heads)
    assert ([each.numpy().item() for each in used], unused) == ([1, 2, 3], None)


@pytest.mark.parametrize("others", ["slices", "dense"])
def test_slices_meet_no_gradient_and_dense_ones(on_three_ranks, others):
    table, bias = tf.Variable(tf.ones((2, 1))), tf.Variable(1.0)
    last = {"slices": lambda: tf.gather(table, np.int64([1])), "dense": lambda: table[1]}[others]
    loss = [lambda: 1 * bias, lambda: tf.gather(table, [0]), last][hvd.rank()]
    gradient, _ = gradients_of(loss, [table, bias], op=hvd.Sum)
    assert isinstance(gradient, tf.IndexedSlices) == (others == "slices")
    assert tf.convert_to_tensor(gradient).numpy().tolist() == [[1], [1]]


@pytest.mark.parametrize("mode", ["function", "session", "xla"])
def test_graphs_that_lack_different_gradients_fail_on_all_ranks(on_two_ranks, mode):
    def make():
        return [tf.Variable(1.0, name=name) for name in "ab"]

    def build():
        heads = make() if mode == "session" else made
        return gradients_of(lambda: 2 * heads[1 - hvd.rank()], heads)[1 - hvd.rank()]

    made = make()
    with pytest.raises(tf.errors.OpError, match=f"On this rank, '{'ab'[hvd.rank()]}:0'"):
        evaluate(mode, build)
    assert hvd.allreduce(tf.constant(1), op=hvd.Sum) == 2


def test_lists_of_other_shapes_are_refused(on_two_ranks):
    variable = tf.Variable(tf.ones(hvd.rank() + 1))
    with pytest.raises(HorovodInternalError, match=r"float32 \(1,\) on rank 0, but float32 \(2,\)"):
        gradients_of(lambda: 2 * variable, [variable])


def test_a_step_that_only_one_rank_takes_is_an_error(on_two_ranks):
    def train():
        for _ in range(1 + hvd.rank()):
            gradients_of(lambda: 2 * variable, [variable])
        hvd.allgather_object("done")

    variable = tf.Variable(1.0)
    with pytest.raises(HorovodInternalError, match="rank 1 is taking a step, while rank 0 waits"):
        train()
    hvd.shutdown()  # Rank 0's allgather is still open.
    hvd.init()


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "function"])
def test_slices_are_averaged_beside_a_rank_that_has_joined(on_three_ranks, compiled):
    def step():
        return gradients_of(lambda: 3 * tf.gather(table, [1] * hvd.rank()), table)

    table = tf.Variable(tf.ones((2, 1)))
    if hvd.rank() > 0:
        gradient = (tf.function(step) if compiled else step)()
        assert gradient.values.numpy().tolist() == [[1]] * 3
        assert gradient.indices.numpy().tolist() == [1] * 3
    hvd.join()


def reports_of(train):
    own = []
    with mock.patch.object(_native, "warn_once", lambda _, text: own.append(text)):
        train()
    return [text for each in hvd.allgather_object(own) for text in each]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "function"])
@pytest.mark.parametrize("mistake", [None, "no broadcast", "a later change"])
def test_weights_that_differ_are_reported_once(on_two_ranks, compiled, mistake):
    def step():
        weight.assign_sub(0.01 * weight)
        weight.assign_sub(0.01 * gradients_of(lambda: (hvd.rank() + 1) * weight, weight))

    def train():
        for index in range(330):
            run()
            if index == 0 and mistake != "no broadcast":
                hvd.broadcast_variables([weight], 0)
            if index == 150 and mistake == "a later change":
                weight.assign_add([hvd.rank()])

    weight = tf.Variable([1.0 + hvd.rank()], name=f"dense_{hvd.rank()}")
    run = tf.function(step) if compiled else step
    texts = reports_of(train)
    assert len(texts) == bool(mistake)
    if mistake:
        when = 2 if mistake == "no broadcast" else 162
        assert f"At step {when}, the tensor 'dense_0:0' on rank 1 differs" in texts[0]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "function"])
def test_a_broadcast_after_the_first_update_is_in_time_however_many_reductions_it_has(
    on_two_ranks, compiled
):
    def train():
        for index in range(3):
            weight.assign_sub(sum(run() for _ in range(3)))
            if index == 0:
                hvd.broadcast_variables([weight], 0)

    def differentiate():
        return gradients_of(lambda: 2 * weight, weight)

    weight = tf.Variable(1.0 * hvd.rank())
    run = tf.function(differentiate) if compiled else differentiate
    assert reports_of(train) == []


def test_a_rank_that_has_the_check_off_takes_part_in_that_of_the_others(on_two_ranks):
    weight = tf.Variable(1.0 * hvd.rank())
    step = tf.function(lambda: weight.assign_sub(gradients_of(lambda: 2 * weight, weight)))
    with mock.patch.dict(os.environ, HOROVOD_REPLICA_CHECK=["off", "warn"][hvd.rank()]):
        assert len(reports_of(lambda: [step() for _ in range(3)])) == 1


def test_the_check_of_a_graph_comes_between_the_writes_before_and_after_it(on_two_ranks):
    def step():
        # Nothing here depends on the gradient, or the gradient on it. Rank 0 is slow to write.
        delay = tf.numpy_function(lambda: time.sleep(0.2 * (1 - hvd.rank())) or 1.0, [], tf.float64)
        weight.assign_add(tf.reshape(delay, ()))
        gradients_of(lambda: 2 * other, [other, weight])
        weight.assign_add(1)

    def check(self, name, weights, rates):
        time.sleep(0.2)
        seen.append(float(dict(weights)["weight:0"]()))

    weight, other, seen = tf.Variable(np.float64(0), name="weight"), tf.Variable(1.0), []
    run = tf.function(step, autograph=False)
    with mock.patch.object(ReplicaCheck, "run", check):
        run(), run()
    assert seen == [1, 3]


def test_a_graph_fails_at_a_difference_if_that_is_asked_for(on_two_ranks):
    weight = tf.Variable(1.0 * hvd.rank())
    step = tf.function(lambda: gradients_of(lambda: 2 * weight, weight))
    with mock.patch.dict(os.environ, HOROVOD_REPLICA_CHECK="error"):
        step()
    weight.assign_add(1)
    with mock.patch.object(_native, "warn_once"):  # noqa: SIM117
        with pytest.raises(tf.errors.FailedPreconditionError, match="a forgotten broadcast"):
            step()


def test_one_graph_checks_the_weights_of_several_tapes_and_sets(on_three_ranks):
    def step():
        sets = [hvd.global_process_set] * 2 + [pair] * 2
        return [
            gradients_of(lambda w=w: 2 * w, w, process_set=each) for w, each in zip(weights, sets)
        ]

    weights = [tf.Variable(1.0) for _ in range(4)]
    with registered([0, 1]) as pair:
        run = tf.function(step, autograph=False)
        assert reports_of(lambda: [run() for _ in range(1000)]) == []
