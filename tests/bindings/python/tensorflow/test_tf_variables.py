"""Broadcasting variables."""

import pytest
import tensorflow as tf
from tf_modes import evaluate, new_session, ops_of, registered, v1

import horovod.tensorflow as hvd


def values_on(rank):
    return [[rank + 0.5, 1.0], rank, rank == 1, b"x" * (rank + 1), []]


def as_lists(values):
    return [each.tolist() if hasattr(each, "tolist") else each for each in values]


def make_variables(**options):
    """Of several types, and in eager mode all of one name."""
    return [v1.Variable(value, name="same", **options) for value in values_on(hvd.rank())]


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("mode", ["eager", "function"])
def test_variables_get_the_roots_values(on_three_ranks, mode, inplace):
    variables = make_variables()
    before = variables[0].read_value()

    def broadcast():
        op = hvd.broadcast_variables(iter([*variables, variables[0]]), 1, inplace=inplace)
        assert op is None if mode == "eager" else isinstance(op, tf.Operation)
        return [each.read_value() for each in variables]

    assert as_lists(evaluate(mode, broadcast)) == values_on(1)
    assert before.numpy().tolist() == values_on(hvd.rank())[0]


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("use_resource", [False, True])
def test_a_session_broadcasts_both_kinds_of_variable(on_two_ranks, use_resource, inplace):
    with new_session() as session:
        variables = make_variables(use_resource=use_resource)
        op = hvd.broadcast_variables(variables, 1, inplace=inplace)
        session.run(v1.global_variables_initializer())
        session.run(op)
        assert as_lists(session.run(variables)) == values_on(1)
        kind = "HorovodBroadcastInplace" + "Resource" * use_resource
        assert (kind in {node.op for node in ops_of(session.graph)}) == (
            inplace and hvd.library.REACHES_VARIABLES
        )


def test_broadcast_in_place_returns_the_values_and_keeps_to_its_set(on_three_ranks):
    variables = make_variables()[:3]
    with registered([0, 2]) as ends:
        if ends.included():
            values = hvd.broadcast_(variables, 2, process_set=ends)
            assert as_lists(each.numpy() for each in values) == values_on(2)[:3]
    assert int(variables[1]) == [2, 1, 2][hvd.rank()]
    assert hvd.broadcast_([], 0) == []


def test_a_broadcast_in_place_that_is_refused_changes_nothing(on_two_ranks):
    variable = tf.Variable(tf.fill([1000 + hvd.rank()], 7.0))
    reader = variable.read_value()
    with pytest.raises(tf.errors.FailedPreconditionError, match="Mismatched BROADCAST tensor"):
        hvd.broadcast_([variable], 0)
    assert set(variable.numpy()) == set(reader.numpy()) == {7}


@pytest.mark.parametrize("use_resource", [False, True])
def test_a_variable_without_a_value_cannot_be_broadcast_in_place(on_two_ranks, use_resource):
    with new_session() as session:
        values = hvd.broadcast_([v1.Variable(1.0, use_resource=use_resource)], hvd.rank())
        with pytest.raises(tf.errors.OpError, match=r"uninitialized|Could not find"):
            session.run(values)


def test_broadcast_in_place_takes_only_variables_of_one_kind(on_two_ranks):
    with tf.Graph().as_default():
        reference = v1.Variable(1.0, use_resource=False)
        for other in v1.Variable(1.0, use_resource=True), v1.Variable(1, use_resource=False):
            with pytest.raises(ValueError, match="reference variables of one type"):
                hvd.broadcast_([reference, other], 0)
    with pytest.raises(ValueError, match="only variables"):
        hvd.broadcast_([tf.ones(1)], 0)
    with pytest.raises(ValueError, match="list of variables"):
        hvd.broadcast_variables(tf.Variable([1.0]), 0)


@pytest.mark.parametrize("use_resource", [False, True])
def test_all_globals_come_from_a_root_that_alone_has_initialized_them(on_two_ranks, use_resource):
    with new_session() as session:
        weight = v1.Variable(hvd.rank() + 3.0, use_resource=use_resource)
        optimizer = v1.train.MomentumOptimizer(0.5, 0.9)
        step = optimizer.minimize(2 * weight)
        if hvd.rank() == 0:
            v1.train.Saver()
            session.run(v1.global_variables_initializer())
            session.run(step)
        session.run(hvd.broadcast_global_variables(0))
        assert session.run([weight, optimizer.get_slot(weight, "momentum")]) == [2, 2]


def test_there_are_no_globals_in_eager_mode(on_two_ranks):
    with pytest.raises(RuntimeError, match="does not support eager execution"):
        hvd.broadcast_global_variables(0)


def test_the_hook_broadcasts_in_each_new_graph(on_two_ranks):
    hook = hvd.BroadcastGlobalVariablesHook(1)
    assert (hook.root_rank, hook.device, hook.bcast_op) == (1, "", None)
    for start in 10, 20:
        with tf.Graph().as_default() as graph:
            weight = v1.Variable(start + hvd.rank())
            with v1.train.MonitoredTrainingSession(hooks=[hook]) as session:
                assert session.run(weight) == start + 1
            assert hook.bcast_op.graph is graph


@pytest.mark.parametrize("inplace", [False, True])
def test_a_variable_of_unknown_rank_takes_the_roots_shape(on_two_ranks, mode, inplace):
    def make():
        values = [[1.0, [b"a", b"bc"]], [[[2.0], [3.0]], b"d"]][hvd.rank()]
        return [tf.Variable(each, shape=tf.TensorShape(None)) for each in values]

    def build():
        own = make() if mode == "session" else variables
        done = hvd.broadcast_variables(own, 1, inplace=inplace)
        with tf.control_dependencies([done] if mode == "session" else []):
            return [each.read_value() for each in own]

    variables = make()
    assert as_lists(evaluate(mode, build)) == [[[2], [3]], b"d"]
