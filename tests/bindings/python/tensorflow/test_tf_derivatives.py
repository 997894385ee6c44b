"""The gradient of each op. Their scales are Horovod's."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose
from tf_modes import adasum, gradients_of, registered, sample, samples

import horovod.tensorflow as hvd


def incoming(shape=(2, 3), salt=1):
    return sample(hvd.rank(), shape, salt)


@pytest.mark.parametrize("mode", ["eager", "function", "session", "xla"])
def test_allreduce_reduces_its_gradient_in_the_same_way(on_three_ranks, mode):
    def reduce(a, b, c):
        group = hvd.grouped_allreduce([b, c], op=hvd.Sum, postscale_factor=2)
        return [hvd.allreduce(a, prescale_factor=0.5), *group]

    weights = [incoming(salt=salt) for salt in (1, 2, 3)]
    a, b, c = gradients_of(mode, reduce, [sample(hvd.rank())] * 3, weights)
    assert_allclose(a, samples(salt=1).mean(0) / 2)
    assert_allclose(b, 2 * samples(salt=2).sum(0))
    assert_allclose(c, 2 * samples(salt=3).sum(0))


def test_other_reductions_have_their_true_derivative(on_two_ranks, mode):
    references = {hvd.Min: np.minimum, hvd.Max: np.maximum, hvd.Product: np.multiply}
    for op, reference in {**references, hvd.Adasum: adasum}.items():
        (gradient,) = gradients_of(
            mode,
            lambda own, op=op: hvd.allreduce(own, op=op, prescale_factor=2, postscale_factor=0.25),
            [sample(hvd.rank())],
            [incoming()],
        )
        for place in np.ndindex(2, 3):
            step = np.zeros((2, 2, 3))
            step[(hvd.rank(), *place)] = 1e-6
            up, down = (reference(*2 * (samples() + each)) / 4 for each in (step, -step))
            slope = np.sum((up - down) * samples(salt=1).sum(0)) / 2e-6
            assert gradient[place] == pytest.approx(slope, abs=1e-6)


def test_allgather_gives_each_rank_the_average_of_its_rows(on_three_ranks, mode):
    rank = hvd.rank()

    def gather(a, b, c):
        return [hvd.allgather(a), *hvd.grouped_allgather([b, c])]

    inputs = [np.ones((rank, 2)), np.ones((2 - rank, 2)), np.ones((1, 2))]
    a, b, c = gradients_of(mode, gather, inputs, [incoming((3, 2))] * 3)
    average = samples((3, 2), salt=1).mean(0)
    assert_allclose(a, np.split(average, [0, 1])[rank])
    assert_allclose(b, np.split(average, [2, 3])[rank])
    assert_allclose(c, average[[rank]])


def test_broadcast_gives_the_root_the_average(on_three_ranks, mode):
    (own,) = gradients_of(mode, lambda own: hvd.broadcast(own, 1), [incoming()], [incoming()])
    assert_allclose(own, samples(salt=1).mean(0) * (hvd.rank() == 1))


def test_alltoall_sends_the_gradient_back_and_unsent_rows_get_none(on_two_ranks, mode):
    rank = hvd.rank()
    weights = 10.0 * rank + np.arange(1.0, 3 + 2 * rank)
    (own,) = gradients_of(mode, lambda own: hvd.alltoall(own, [1, 2])[0], [np.ones(4)], [weights])
    assert own.tolist() == [[1, 11, 12, 0], [2, 13, 14, 0]][rank]


def test_reducescatter_gathers_the_gradient(on_two_ranks, mode):
    def scatter(a, b):
        group = hvd.grouped_reducescatter([b], op=hvd.Sum, postscale_factor=4)
        return [hvd.reducescatter(a, prescale_factor=0.5), *group]

    weights = [np.array([1.0, 2]), np.array([3.0])][hvd.rank()]
    a, b = gradients_of(mode, scatter, [np.ones(3)] * 2, [weights] * 2)
    assert (a.tolist(), b.tolist()) == ([0.5, 1, 1.5], [8, 16, 24])


def test_gradients_stay_within_their_process_set(on_three_ranks, mode):
    def collect(a, b):
        return [hvd.allgather(a, process_set=pair), hvd.broadcast(b, 2, process_set=pair)]

    with registered([1, 2]) as pair:
        if pair.included():
            weights = [hvd.rank() * np.array([2.0, 4]), hvd.rank() * np.array([2.0])]
            a, b = gradients_of(mode, collect, [np.ones(1)] * 2, weights)
            assert [a, b] == [[3, 0], [6, 3]][pair.rank()]


def test_a_second_derivative_and_an_unused_member_of_a_group_work(on_two_ranks):
    own = tf.Variable(hvd.rank() + 1.0)
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            cube, _ = hvd.grouped_allreduce([own**3, own * 2], op=hvd.Sum)
        slope = inner.gradient(cube, own)
    assert slope == 2 * 3 * own**2
    assert outer.gradient(slope, own) == 2 * 6 * own


def test_queries_join_and_a_broadcast_in_place_have_no_gradient(on_two_ranks):
    with tf.Graph().as_default():
        own = tf.constant(1.0)
        factor = tf.cast(hvd.size_op() + hvd.rank_op() + hvd.join(), tf.float32)
        reference = tf.compat.v1.Variable(1.0, use_resource=False)
        (shared,) = hvd.broadcast_([reference], 0)
        of_own, of_reference = tf.gradients(own * factor + shared, [own, reference])
        assert of_own is not None
        assert of_reference is None


def test_a_float64_result_takes_a_float32_gradient(on_two_ranks, mode):
    def every_op(*tensors):
        singles = hvd.allreduce, hvd.allgather, hvd.alltoall, hvd.reducescatter
        groups = hvd.grouped_allreduce, hvd.grouped_allgather, hvd.grouped_reducescatter
        functions = [
            *singles,
            *(lambda each, group=group: group([each])[0] for group in groups),
            lambda each: hvd.broadcast(each, 0),
            lambda each: hvd.allreduce(each, op=hvd.Max),
        ]
        return [function(each) for function, each in zip(functions, tensors)]

    rank, rows = hvd.rank(), [2, 4, 2, 1, 2, 4, 1, 2, 2]
    incoming = [np.ones(each, "float32") for each in rows]
    gradients = gradients_of(mode, every_op, [np.full(2, rank + 1.0)] * len(rows), incoming)
    assert [each.tolist() for each in gradients] == [[1, 1]] * 7 + [[1 - rank] * 2, [2 * rank] * 2]
    assert {each.dtype.name for each in gradients} == {"float64"}
