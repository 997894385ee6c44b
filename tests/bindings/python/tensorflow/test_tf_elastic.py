"""horovod.tensorflow.elastic."""

import sys

import numpy as np
import pytest
import tensorflow as tf
import tf_elastic_training
from elastic_job import run_elastic, told
from numpy.testing import assert_allclose
from tf_modes import evaluate, new_session, registered, v1
from tf_network import Network, batch_of

import horovod.tensorflow as hvd
from horovod.common import util
from horovod.common.exceptions import HorovodInternalError


def train_in_one_process(sizes):
    network = Network()
    for step, size in enumerate(sizes):
        batches = [batch_of(step, rank) for rank in range(size)]
        with tf.GradientTape() as tape:
            loss = network.loss(*map(np.concatenate, zip(*batches)))
        tf_elastic_training.descend(network.variables, tape.gradient(loss, network.variables))
    return network.variables


@pytest.mark.parametrize("mode", ["function", pytest.param("xla", marks=pytest.mark.slow)])
def test_training_goes_on_through_a_death_and_growth_without_a_new_trace(tmp_path, mode):
    program = sys.executable, tf_elastic_training.__file__, mode
    reports = told(run_elastic(tmp_path, "localhost:2", program))
    assert (tmp_path / "spoil1").exists()
    assert len(reports) == 3
    for sizes, weights, traces in reports:
        # When the dead worker's successor arrives is a matter of timing.
        assert (sizes[:2], sizes[4:], traces) == ([2, 2], [3, 3], 1)
        for result, expected in zip(weights, train_in_one_process(sizes)):
            assert_allclose(result, expected, rtol=1e-9)


def test_each_sync_sends_the_variables_and_restore_goes_back_to_the_commit(on_two_ranks):
    variable = tf.Variable([hvd.rank() + 1.0])
    state = hvd.elastic.TensorFlowState([variable], step=hvd.rank())
    assert state.variables == [variable]
    assert variable == hvd.rank() + 1
    for start in 10, 20:
        variable.assign([start + hvd.rank()])
        state.sync()
        assert (variable, state.step) == (start, 0)
    variable.assign_add([1])
    state.restore()
    assert variable == 20
    variable.assign_add([1])
    state.step = 1
    state.commit()
    variable.assign_add([1])
    state.step = 2
    state.restore()
    assert (variable, state.step) == (21, 1)


@pytest.mark.parametrize("use_resource", [False, True])
def test_a_state_holds_the_globals_of_a_final_graph(on_two_ranks, use_resource):
    with new_session() as session:
        variable = v1.Variable(hvd.rank() + 1.0, use_resource=use_resource)
        grow = variable.assign_add(1)
        session.run(variable.initializer)
        state = hvd.elastic.TensorFlowState()
        assert state.session is session
        session.graph.finalize()
        state.sync()
        assert session.run(variable) == 1
        session.run(grow)
        state.commit()
        session.run(grow)
        state.restore()
        assert session.run(variable) == 2
    with tf.Graph().as_default(), pytest.raises(ValueError, match="needs a session"):
        hvd.elastic.TensorFlowState()


CALLS = {
    "allreduce": lambda: hvd.allreduce(tf.ones(2)),
    "grouped": lambda: hvd.grouped_allgather([tf.ones(2)]),
    "alltoall": lambda: hvd.alltoall(tf.ones(2)),
    "reducescatter": lambda: hvd.reducescatter(tf.ones(2)),
}


@pytest.mark.parametrize(
    ("mode", "call"),
    [
        ("eager", "grouped"),
        ("function", "alltoall"),
        ("session", "reducescatter"),
        ("xla", "allreduce"),
    ],
)
def test_run_recovers_when_any_op_finds_that_a_rank_has_left(on_two_ranks, mode, call):
    starts = []

    @hvd.elastic.run
    def train(state):
        starts.append(state.step)
        state.step += 1
        if len(starts) == 1 and hvd.rank() == 1:
            raise HorovodInternalError("as if a peer had gone")
        evaluate(mode, CALLS[call])
        return state.step

    assert (train(hvd.elastic.TensorFlowState([], step=5)), starts) == (6, [5, 5])


def test_run_takes_any_unknown_error_that_names_one_of_our_ops_for_a_failure(on_two_ranks):
    errors = [tf.errors.UnknownError(None, None, "[[node HorovodGroupedAllreduce_a_b]]")]

    @hvd.elastic.run
    def train(state):
        state.step += 1
        if errors:
            raise errors.pop()
        return state.step

    assert train(hvd.elastic.TensorFlowState([], step=0)) == 1


@pytest.mark.parametrize("mode", ["function", "xla"])
def test_run_passes_on_what_another_try_would_not_mend(on_two_ranks, mode):
    def fail(_):
        raise tf.errors.UnknownError(None, None, "the disk is full")

    def disagree(_):
        evaluate(mode, lambda: hvd.allreduce(tf.ones(1 + hvd.rank())))

    for train, words in (fail, "disk is full"), (disagree, "Mismatched"):
        with pytest.raises(tf.errors.OpError, match=words):
            hvd.elastic.run(train)(hvd.elastic.TensorFlowState([]))


def test_a_graph_of_an_elastic_job_asks_at_each_run_who_is_in_the_set(on_three_ranks):
    variable = tf.Variable(1.0)

    @tf.function(autograph=False)
    def differentiate():
        with tf.GradientTape() as tape:
            target = variable * (hvd.rank() + 1)
        options = {"op": hvd.Sum, "process_set": members}
        return hvd.DistributedGradientTape(tape, **options).gradient(target, variable)

    hvd.shutdown()
    hvd.init()  # So that both sets get the same id.
    with util.env(HOROVOD_ELASTIC="1"), registered([0, 1]) as members:
        assert differentiate() == [3, 3, 3][hvd.rank()]
    with registered([1, 2]):
        assert differentiate() == [1, 5, 5][hvd.rank()]


def traced_squares_of_slices(table, process_set):
    """A compiled function that gives each row's sum of squared slices, from within a branch."""

    def squares(words):
        with tf.GradientTape() as tape:
            target = tf.reduce_sum(tf.gather(table, words))
        slices = hvd.DistributedGradientTape(tape, process_set=process_set).gradient(target, table)
        return tf.math.unsorted_segment_sum(slices.values**2, slices.indices, 3)

    def branch(words):
        return tf.cond(words[0] >= 0, lambda: squares(words), lambda: tf.zeros(3))

    return tf.function(branch, autograph=False, jit_compile=True)


def test_under_xla_slices_stay_apart_when_the_members_change(on_three_ranks):
    hvd.shutdown()
    hvd.init()  # So that both sets get the same id.
    table, words = tf.Variable(tf.ones(3)), tf.constant([0] * 100 + [hvd.rank()])
    squares = None
    for ranks, counts in ([1, 2], [200, 1, 1]), ([0, 1], [201, 1, 0]):
        with util.env(HOROVOD_ELASTIC="1"), registered(ranks) as members:
            if members.included():
                squares = squares or traced_squares_of_slices(table, members)
                assert_allclose(squares(words), np.array(counts) / 4, rtol=1e-5)


def test_under_xla_a_session_of_an_elastic_job_refuses_slices(on_two_ranks):
    def build():
        squares = traced_squares_of_slices(tf.Variable([1.0]), hvd.global_process_set)
        return squares(tf.constant([0]))

    refusal = pytest.raises(NotImplementedError, match="sparse_as_dense=True")
    with util.env(HOROVOD_ELASTIC="1"), refusal:
        evaluate("session", build)


def test_the_state_for_keras_is_at_hand():
    assert issubclass(hvd.elastic.TensorFlowKerasState, hvd.elastic.ObjectState)
