"""Misuse gives TensorFlow's own classes of error, and leaves the job usable."""

import pytest
import tensorflow as tf
from tf_modes import evaluate, registered

import horovod.tensorflow as hvd
from horovod.common.waiting import count_joins

MISMATCHES = {
    "Mismatched data types": lambda r: hvd.allreduce(tf.ones(2, [tf.int32, tf.int64][r]), name="x"),
    "Mismatched ALLREDUCE tensor shapes": lambda r: hvd.allreduce(tf.ones([[2, 3], [3, 2]][r])),
    "Mismatched ALLGATHER tensor shapes": lambda r: hvd.allgather(tf.ones([1, 1 + r])),
    "Mismatched BROADCAST root ranks": lambda r: hvd.broadcast(tf.ones(1), r),
    "Mismatched reduction operation": lambda r: hvd.allreduce(tf.ones(1), op=r),
    "Mismatched prescale": lambda r: hvd.allreduce(tf.ones(1), prescale_factor=1 + r),
    "Mismatched operations": lambda r: [hvd.allreduce, hvd.allgather][r](tf.ones(2), name="x"),
}
REFUSALS = {
    "invalid root rank": lambda: hvd.broadcast(tf.ones(1), 2),
    "1D splits tensor": lambda: hvd.alltoall(tf.ones(2), [[1, 1]]),
    "32-bit integer": lambda: hvd.alltoall(tf.ones(2), tf.constant([1, 1], tf.int64)),
    "Sum of splits entries is greater": lambda: hvd.alltoall(tf.ones(2), [2, 1]),
    "not an even multiple of the number of workers": lambda: hvd.alltoall(tf.ones(3)),
    "Number of entries in splits": lambda: hvd.alltoall(tf.ones(3), [1, 1, 1]),
    "does not exist, or has not been registered": lambda: hvd.size_op(99),
    "has not been registered": lambda: hvd.allgather(tf.ones(1), process_set=hvd.ProcessSet([0])),
}


def assert_job_is_usable():
    assert hvd.allreduce(tf.constant(1), op=hvd.Sum) == hvd.size()


def test_ranks_that_disagree_all_get_a_failed_precondition(on_two_ranks, mode):
    for words, call in MISMATCHES.items():
        with pytest.raises(tf.errors.FailedPreconditionError, match=words):
            evaluate(mode, lambda call=call: call(hvd.rank()))
    assert_job_is_usable()


def test_bad_arguments_are_refused_on_the_caller_alone(on_two_ranks, mode):
    for words, call in REFUSALS.items() if hvd.rank() == 0 else ():
        with pytest.raises(tf.errors.InvalidArgumentError, match=words):
            evaluate(mode, call)
    assert_job_is_usable()


def test_a_scalar_has_no_rows(on_two_ranks):
    with pytest.raises(tf.errors.InvalidArgumentError, match="does not support scalar inputs"):
        hvd.reducescatter(tf.constant(1.0))
    for gather in hvd.allgather, hvd.alltoall:
        with pytest.raises(tf.errors.FailedPreconditionError, match="rank-zero tensor"):
            gather(tf.constant(1.0))
    with pytest.raises(ValueError, match="at least rank 1"):
        evaluate("function", lambda: hvd.reducescatter(tf.constant(1.0)))


def test_reducescatter_only_sums_and_averages(on_two_ranks, mode):
    with pytest.raises(tf.errors.AbortedError, match="only supports AVERAGE and SUM"):
        evaluate(mode, lambda: hvd.reducescatter(tf.ones(2), op=hvd.Max))


def test_slices_take_neither_other_ops_nor_scales(on_two_ranks):
    slices = tf.IndexedSlices(tf.ones((1, 1)), tf.constant([0]))
    refused = {"op": hvd.Adasum}, {"op": hvd.Max}, {"postscale_factor": 2}
    for options in refused if hvd.rank() == 0 else ():  # So nothing may have started.
        with pytest.raises(NotImplementedError, match="IndexedSlices"):
            hvd.allreduce(slices, **options)
        with pytest.raises(NotImplementedError, match="IndexedSlices"):
            hvd.grouped_allreduce([tf.ones(1), slices], **options)
    assert_job_is_usable()


def test_only_an_average_over_an_unknown_set_is_a_value_error(on_two_ranks):
    unknown = hvd.ProcessSet([0])
    unknown.process_set_id = 10
    for reduce in hvd.allreduce, hvd.grouped_allreduce, hvd.reducescatter:
        with pytest.raises(ValueError, match="has not been registered"):
            reduce([1.0], process_set=unknown)
        with pytest.raises(tf.errors.InvalidArgumentError, match="has not been registered"):
            reduce([1.0], op=hvd.Sum, process_set=unknown)


def test_a_group_is_not_one_tensor(on_two_ranks):
    for grouped in hvd.grouped_allreduce, hvd.grouped_allgather, hvd.grouped_reducescatter:
        with pytest.raises(TypeError, match="list of tensors"):
            grouped(tf.ones((2, 2)))


def test_adasum_needs_the_global_set_and_a_power_of_two(on_three_ranks):
    with pytest.raises(NotImplementedError, match="power of 2"):
        hvd.allreduce(tf.ones(1), op=hvd.Adasum)
    with registered([0, 1]) as pair, pytest.raises(NotImplementedError, match="global process set"):
        hvd.allreduce(tf.ones(1), op=hvd.Adasum, process_set=pair)


def test_a_rank_that_has_joined_cannot_be_gathered_from(on_two_ranks):
    if hvd.rank() == 1:
        with pytest.raises(tf.errors.FailedPreconditionError, match="not supported with Join"):
            hvd.allgather(tf.ones(1))
    before = count_joins()
    assert hvd.join() == 1
    assert count_joins() == before + 1


def test_a_shutdown_ends_what_a_graph_waits_for_and_init_starts_afresh(on_two_ranks):
    step = tf.function(lambda: hvd.allreduce(tf.constant(1), op=hvd.Sum), autograph=False)
    assert step() == 2
    if hvd.rank() == 0:
        with pytest.raises(tf.errors.UnknownError, match=r"HorovodAllreduce.*has been shut down"):
            step()
    hvd.shutdown()
    assert hvd.process_set_included_op() < 0
    with pytest.raises(ValueError, match="has not been initialized"):
        hvd.allreduce(tf.ones(1))
    for call in step, hvd.rank_op, lambda: hvd.allgather(tf.ones(1)):
        with pytest.raises(tf.errors.FailedPreconditionError, match="has not been initialized"):
            call()
    hvd.init()
    assert step() == 2
