"""The op HorovodStep: who takes part in a step, with which gradients, and the replica check."""

import contextlib

import pytest
import tensorflow as tf
from tf_modes import evaluate, registered

import horovod.tensorflow as hvd
from horovod import _native
from horovod.tensorflow import library, xla
from horovod.tensorflow.launch import launch
from horovod.tensorflow.library import Request

pytestmark = pytest.mark.usefixtures("on_three_ranks")


def step_op(**attributes):
    return launch("Step", "step", [], reduce_op=hvd.Average, **attributes).members


@pytest.fixture(params=["function", "session"])
def mode(request):
    return request.param


def test_a_step_counts_the_ranks(mode):
    assert evaluate(mode, lambda: step_op(layout=2**31 - 1)) == 3


@pytest.mark.parametrize("layouts", [(1, 2, 3), (0, 0, 2**31 - 1), (1 << 16, 1, 1)])
def test_different_layouts_fail_on_every_rank_and_the_job_goes_on(mode, layouts):
    text = f"rank {hvd.rank()} differs"
    with pytest.raises(tf.errors.FailedPreconditionError, match=text):
        evaluate(mode, lambda: step_op(layout=layouts[hvd.rank()], complaint=text))
    assert evaluate(mode, lambda: step_op(layout=7)) == 3


def test_a_rank_that_has_joined_in_a_process_set_does_not_count(mode):
    with registered([1, 2]) as pair:
        set_id = pair.process_set_id
        if hvd.rank() == 2:
            assert evaluate(mode, lambda: step_op(layout=9, process_set_id=set_id)) == 1
        if pair.included():
            (last,) = _native.join((), None, "join", None, set_id)
            assert tf.experimental.dlpack.from_dlpack(last).numpy().tolist() == [2]


@contextlib.contextmanager
def checking_with(check):
    """The job is shared, so the product's own check comes back afterwards."""
    library.set_replica_check(check)
    try:
        yield
    finally:
        library._replica_checks.pop()
        library._plugin.hvd_tensorflow_set_replica_check([None, *library._replica_checks][-1])


def checks(key, verdict):
    """Runs a step 330 times. Returns the calls of the replica check, and the steps that failed."""
    calls, failures = [], {}

    def check(key, name, run_count):
        assert name == "step"
        calls.append((key, run_count, int(hvd.allreduce(tf.constant(1), op=hvd.Sum))))
        return verdict()

    step = tf.function(lambda: step_op(layout=0, replica_check=key), autograph=False)
    with checking_with(check):
        for count in range(1, 331):
            try:
                step()
            except tf.errors.FailedPreconditionError as error:
                failures[count] = error.message
    return calls, failures


def test_all_ranks_check_their_replicas_when_one_asks():
    key = 2**63 - 1 if hvd.rank() == 1 else 0
    assert checks(key, lambda: Request.REGULAR) == (
        [(key, count, 3) for count in (1, 2, 162, 322)],
        {},
    )


def test_checks_end_once_no_rank_asks_for_them():
    assert checks(5, lambda: Request.NEVER) == ([(5, 1, 3)], {})
    assert checks(-5, lambda: Request.REGULAR) == ([], {})


def test_a_check_that_raises_fails_one_step():
    def refuse():
        raise ValueError("replicas differ " + "€" * 5000)

    calls, failures = checks(5, refuse)
    assert (calls, list(failures)) == ([(5, 1, 3)], [1])
    assert "replicas differ €€" in failures[1]


def test_under_xla_a_step_ends_the_program_before_its_allreduces():
    def train(layout, length):
        xla.step("step", layout, text)
        return hvd.allreduce(tf.ones(length), op=hvd.Sum, name=f"gradient_{length}")

    text = f"rank {hvd.rank()} differs"
    with pytest.raises(tf.errors.OpError, match=text):
        evaluate("xla", lambda: train(hvd.rank(), 1 + hvd.rank()))
    assert evaluate("xla", lambda: train(4, 2)).tolist() == [3, 3]
