"""DistributedOptimizer around an optimizer of TensorFlow 1."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose
from tf_modes import adasum, new_session, ops_of, registered, v1
from tf_network import Network, batch_of, combined_batch

import horovod.tensorflow as hvd


def train(optimizer, batches, make_step=None, use_resource=True):
    """The weights and the global step after each batch, and our nodes."""
    with new_session() as session:
        network = Network(use_resource=use_resource)
        inputs = v1.placeholder(tf.int64, [None]), v1.placeholder(tf.float64, [None, 1])
        loss, count = network.loss(*inputs), v1.train.get_or_create_global_step()
        optimizer = optimizer()
        if make_step is None:
            step = optimizer.minimize(loss, global_step=count, name="train_step")
            assert step.name.startswith("train_step")
        else:
            step = make_step(optimizer, loss, network.variables)
        session.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
        history = []
        for batch in batches:
            session.run(step, dict(zip(inputs, batch)))
            weights = np.concatenate([each.ravel() for each in session.run(network.variables)])
            history.append((weights, session.run(count)))
        return history, ops_of(session.graph)


def adam():
    return v1.train.AdamOptimizer(0.1)


def sgd(rate=0.125):
    return v1.train.GradientDescentOptimizer(rate)


def wrapped(optimizer, **options):
    return lambda: hvd.DistributedOptimizer(optimizer(), **options)


def assert_same_end(ours, theirs):
    assert_allclose(ours[-1][0], theirs[-1][0], rtol=1e-9)


@pytest.mark.parametrize("use_resource", [False, True])
def test_training_equals_one_process_on_the_combined_batch(on_two_ranks, use_resource):
    ours, nodes = train(wrapped(adam), map(batch_of, range(4)), use_resource=use_resource)
    assert_same_end(ours, train(adam, map(combined_batch, range(4)))[0])
    assert ours[-1][1] == 4
    assert nodes[0].name.startswith("DistributedAdamOptimizer_Allreduce/")


def clip_and_apply(optimizer, loss, variables):
    pairs = optimizer.compute_gradients(loss, variables)
    gradients = [tf.convert_to_tensor(gradient) for gradient, _ in pairs]
    return optimizer.apply_gradients(zip(tf.clip_by_global_norm(gradients, 0.5)[0], variables))


def apply_plain_gradients(optimizer, loss, variables):
    return optimizer.apply_gradients(zip(tf.gradients(loss, variables), variables))


@pytest.mark.parametrize("make_step", [clip_and_apply, apply_plain_gradients])
def test_gradients_are_reduced_exactly_once_however_they_arrive(on_two_ranks, make_step):
    def on_twice_the_loss(optimizer, loss, variables):
        return make_step(optimizer, 2 * loss, variables)

    optimizer = wrapped(sgd, op=hvd.Sum, sparse_as_dense=True)
    ours, _ = train(optimizer, map(batch_of, range(3)), make_step)
    assert_same_end(ours, train(sgd, map(combined_batch, range(3)), on_twice_the_loss)[0])


def test_all_ranks_skip_a_step_whose_scaled_loss_overflows_on_one(on_two_ranks):
    with new_session() as session:
        weight, pull = v1.Variable(0.0), v1.placeholder(tf.float32, ())
        scaling = v1.mixed_precision.MixedPrecisionLossScaleOptimizer
        step = scaling(hvd.DistributedOptimizer(sgd(1)), "dynamic").minimize(pull * weight)
        session.run(v1.global_variables_initializer())
        for pulls in [1, 2], [1, 1e38], [3, 4]:
            session.run(step, {pull: pulls[hvd.rank()]})
        assert session.run(weight) == -5


def test_gradients_that_leave_the_graph_and_come_back_are_not_summed_again(on_two_ranks):
    with new_session() as session:
        weight, fed = v1.Variable(0.0), v1.placeholder(tf.float32, ())
        optimizer = hvd.DistributedOptimizer(sgd(1), op=hvd.Sum)
        ((gradient, _),) = optimizer.compute_gradients((hvd.rank() + 1) * weight)
        step = optimizer.apply_gradients([(fed, weight)])
        session.run(weight.initializer)
        session.run(step, {fed: session.run(gradient)})
        assert session.run(weight) == -3


@pytest.mark.parametrize("make_step", [None, apply_plain_gradients], ids=["minimize", "plain"])
@pytest.mark.parametrize("is_averaging", [False, True])
def test_accumulation_steps_once_in_so_many_runs(on_two_ranks, is_averaging, make_step):
    optimizer = wrapped(
        sgd,
        backward_passes_per_step=3,
        average_aggregated_gradients=is_averaging,
        sparse_as_dense=True,
    )
    ours, nodes = train(optimizer, map(batch_of, range(6)), make_step)
    rate = 0.125 if is_averaging else 0.375
    theirs, _ = train(lambda: sgd(rate), [combined_batch(0, 1, 2), combined_batch(3, 4, 5)])
    assert_same_end(ours[:3], theirs[:1])
    assert_same_end(ours[:5], theirs[:1])
    assert_same_end(ours, theirs)
    assert [node.op for node in nodes] == ["HorovodStep"]
    assert make_step or [count for _, count in ours] == [1, 2, 3, 4, 5, 6]


def test_train_ops_of_one_optimizer_count_their_own_passes(on_two_ranks):
    with new_session() as session:
        first, second = v1.Variable(0.0), v1.Variable(0.0)
        optimizer = hvd.DistributedOptimizer(sgd(1), backward_passes_per_step=2)
        steps = [optimizer.minimize(2 * each, var_list=[each]) for each in (first, second)]
        steps.append(apply_plain_gradients(optimizer, (hvd.rank() + 1) * first, [first]))
        session.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
        history = []
        for step in 0, 1, 0, 1, 2, 2:
            session.run(steps[step])
            history.append(session.run([first, second]))
        assert history == [[0, 0], [0, 0], [-4, 0], [-4, -4], [-4, -4], [-7, -4]]


def test_accumulation_keeps_its_sums_out_of_checkpoints_and_says_what_it_needs(on_two_ranks):
    with pytest.raises(ValueError, match="only in a graph"):
        hvd.DistributedOptimizer(adam(), backward_passes_per_step=2)
    with pytest.raises(ValueError, match="sparse_as_dense=True"):
        train(wrapped(adam, backward_passes_per_step=2), [])
    with pytest.raises(ValueError, match="average_aggregated_gradients"):
        hvd.DistributedOptimizer(adam(), op=hvd.Adasum, average_aggregated_gradients=True)
    with tf.Graph().as_default():
        weight = v1.Variable(0.0)
        hvd.DistributedOptimizer(sgd(), backward_passes_per_step=2).minimize(2 * weight)
        assert (len(v1.global_variables()), len(v1.local_variables())) == (1, 2)


@pytest.mark.parametrize("use_resource", [False, True])
@pytest.mark.parametrize("passes", [1, 2])
def test_adasum_combines_the_changes_that_each_rank_makes(on_two_ranks, passes, use_resource):
    pulls = np.array([[1.0, 2], [3, -1]])
    with new_session() as session:
        weight = v1.Variable(np.ones(2), use_resource=use_resource)
        plain = v1.train.MomentumOptimizer(0.1, 0.5)
        optimizer = hvd.DistributedOptimizer(plain, op=hvd.Adasum, backward_passes_per_step=passes)
        assert optimizer.get_name() == "DistributedDeltaMomentumOptimizer"
        step = optimizer.minimize(tf.reduce_sum(pulls[hvd.rank()] * weight**2 / 2))
        session.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
        expected, momenta = np.ones(2), 0
        for _ in range(3):
            for _ in range(passes):
                session.run(step)
            momenta = 0.5 * momenta + passes * pulls * expected
            expected += adasum(*(-0.1 * momenta))
            assert_allclose(session.run(weight), expected, rtol=1e-6)


def test_the_wrapper_is_an_optimizer_that_changes_no_variable_name(on_two_ranks):
    def names(wrap):
        with tf.Graph().as_default():
            weight, plain = v1.Variable(0.0, name="weight"), adam()
            optimizer = wrap(plain)
            optimizer.minimize(2 * weight)
            assert optimizer.get_slot(weight, "m") is plain.get_slot(weight, "m")
            assert optimizer.get_slot_names() == ["m", "v"]
            assert len(optimizer.variables()) == 4
            return [each.name for each in v1.global_variables()]

    assert names(hvd.DistributedOptimizer) == names(lambda plain: plain)
    plain = adam()
    optimizer = hvd.DistributedOptimizer(plain)
    assert isinstance(optimizer, v1.train.Optimizer)
    assert (optimizer._optimizer, optimizer.get_name()) == (plain, "DistributedAdamOptimizer")
    with pytest.raises(ValueError, match="distributed already"):
        hvd.DistributedOptimizer(optimizer)


def test_an_object_checkpoint_is_that_of_the_plain_optimizer(on_two_ranks, tmp_path):
    def step(optimizer, weight):
        optimizer.minimize(lambda: weight**2, var_list=[weight])

    for saver, loader in (wrapped(adam), adam), (adam, wrapped(adam)):
        first = tf.train.Checkpoint(optimizer=saver(), weight=tf.Variable(1.0))
        step(first.optimizer, first.weight)
        path = first.save(str(tmp_path / f"rank{hvd.rank()}"))
        second = tf.train.Checkpoint(optimizer=loader(), weight=tf.Variable(5.0))
        status = second.restore(path)
        for each in first, second:
            step(each.optimizer, each.weight)
        status.assert_consumed()
        assert first.weight == second.weight


def test_local_variables_and_ranks_outside_the_set_keep_their_own_gradient(on_three_ranks):
    with registered([0, 2]) as ends, new_session() as session:
        shared, own, unused = (v1.Variable(0.0) for _ in range(3))
        optimizer = hvd.DistributedOptimizer(sgd(1), op=hvd.Sum, process_set=ends)
        optimizer.register_local_var(own)
        step = optimizer.minimize((hvd.rank() + 1) * (shared + own))
        session.run(v1.global_variables_initializer())
        session.run(step)
        expected = [[-4, -0.5, 0], [-2, -2, 0], [-4, -1.5, 0]]
        assert session.run([shared, own, unused]) == expected[hvd.rank()]


def test_a_keras_optimizer_keeps_its_op_and_refuses_adasum(on_two_ranks):
    weight = tf.Variable(0.0)
    optimizer = hvd.DistributedOptimizer(
        tf.keras.optimizers.SGD(1.0), op=hvd.Sum, groups=[[weight]]
    )
    assert isinstance(optimizer, tf.keras.optimizers.SGD)
    optimizer.apply_gradients([(tf.constant(hvd.rank() + 1.0), weight)])
    assert weight == -3
    with pytest.raises(ValueError, match="Adasum"):
        hvd.DistributedOptimizer(tf.keras.optimizers.SGD(), op=hvd.Adasum)
