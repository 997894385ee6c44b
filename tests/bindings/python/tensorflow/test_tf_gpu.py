"""The GPU kernels, in a real TensorFlow whose GPU is the double.

The double ends a rank as soon as two streams could touch the same memory in either order.
"""

import ctypes
from pathlib import Path

import gpu_double
import pytest
import tensorflow as tf
from gpu_double import Vector, count, double
from own_job import clean_environment, python_path
from shared_job import SharedJob
from tensorflow.python.framework.kernels import get_registered_kernels_for_op
from tf_modes import QUIET

import horovod.tensorflow as hvd
from gpu_check import tensorflow_ops

# Old builds for the CPU have no kernels that would keep a variable on the double.
HAS_VARIABLES = any(
    each.device_type in ("DEFAULT", "GPU")
    for each in get_registered_kernels_for_op("AssignVariableOp").kernel
)


def job_on_gpus(**variables):
    path = python_path(Path(__file__).parent, gpu_double.HERE)
    environment = clean_environment(**QUIET, **gpu_double.VARIABLES, **variables, PYTHONPATH=path)
    job = SharedJob((2,), environment, module="tf_simulated_gpu")
    yield job
    job.finish()


@pytest.fixture(scope="module")
def on_gpus():
    yield from job_on_gpus()


@pytest.fixture
def on_gpus_with_an_old_driver():
    yield from job_on_gpus(SIMULATED_GPU_DRIVER_VERSION="12040")


@pytest.fixture
def on_staged_gpus():
    yield from job_on_gpus(HOROVOD_TF_GPU_STAGING="1")


def test_every_op_has_a_kernel_for_both_devices():
    kinds = (
        "Allreduce GroupedAllreduce Allgather GroupedAllgather Broadcast BroadcastInplace "
        "BroadcastInplaceResource Alltoall Reducescatter GroupedReducescatter Join Step Size "
        "LocalSize Rank LocalRank ProcessSetIncluded"
    )
    for kind in kinds.split():
        kernels = get_registered_kernels_for_op(f"Horovod{kind}").kernel
        assert sorted(each.device_type for each in kernels) == ["CPU", "GPU"], kind


@pytest.mark.parametrize("is_graph", [False, True])
def test_tensors_stay_on_the_device_and_in_order_with_tensorflows_stream(on_gpus, is_graph):
    double.reset_counters()
    tensorflow_ops.check_collectives(is_graph)
    assert count("nccl_calls") > 0
    assert count("downloads") == count("device_syncs") == 0


@pytest.mark.skipif(not HAS_VARIABLES, reason="This TensorFlow has variables only on the CPU")
def test_variables_are_broadcast_on_the_device(on_gpus):
    tensorflow_ops.check_variables()
    with tf.device("/GPU:0"):
        variable = tf.Variable(tensorflow_ops.queue_copy(tf.constant([7.0] * 100)))
        reader = variable.read_value()
    with pytest.raises(tf.errors.InvalidArgumentError, match="invalid root rank"):
        hvd.broadcast_([variable], 2)
    assert set(variable.numpy()) == set(reader.numpy()) == {7}


@pytest.mark.skipif(not HAS_VARIABLES, reason="This TensorFlow has variables only on the CPU")
def test_the_header_of_a_step_goes_ahead_of_gradients_that_stay_on_the_device(on_gpus):
    @tf.function(autograph=False)
    def differentiate(own):
        with tf.device("/GPU:0"):
            with tf.GradientTape() as tape:
                target = variable.read_value()
            return hvd.DistributedGradientTape(tape, op=hvd.Sum).gradient(target, variable, own)

    with tf.device("/GPU:0"):
        variable = tf.Variable(tensorflow_ops.queue_copy(tf.constant([7.0] * 100)))
        own = tensorflow_ops.queue_copy(tf.constant([hvd.rank() + 1.0] * 100))
    double.reset_counters()
    for _ in range(3):
        assert set(differentiate(own).numpy()) == {3}
    assert count("nccl_calls") >= 3


@pytest.mark.parametrize("is_compiled", [False, True], ids=["function", "xla"])
def test_the_training_of_gpu_check_passes_on_the_cpu(on_two_ranks, is_compiled):
    """The double has no kernels that could train."""
    tensorflow_ops.check_training(is_compiled)


def test_the_double_would_notice_if_we_did_not_wait_for_tensorflows_stream(on_gpus):
    for option in b"record_only", b"ignore_user_waits":
        double.set_option(option, 1)
    with tf.device("/GPU:0"):
        hvd.allreduce(tensorflow_ops.queue_copy(tf.constant([1.0] * 100)))
    found = double.violation_count()
    double.reset()
    assert found > 0


def test_xla_gets_its_allreduce_on_its_own_stream(on_gpus):
    from tf_simulated_gpu import custom_call

    device, stream = hvd.rank(), double.create_stream(hvd.rank())
    source, own, total, token = (Vector(device, [device + 1.0, 5]) for _ in range(4))
    double.wait_stream(device, stream, None)
    double.copy(own.address, source.address, 8, stream)
    buffers = (ctypes.c_void_p * 4)(own.address, token.address, total.address, token.address)
    text, status = b"0 1 1.0 2.0 1 1 1 2 a name", ctypes.create_string_buffer(64)
    custom_call()(stream, buffers, text, len(text), status)
    double.wait_stream(device, None, stream)
    assert (total.read(), status.raw) == ([6, 20], bytes(64))


def test_with_an_old_driver_the_host_waits_instead(on_gpus_with_an_old_driver):
    tensorflow_ops.check_collectives(is_graph=True, rounds=2)
    assert count("device_syncs") > 0
    assert count("downloads") == 0


def test_a_variable_has_tensorflow_stage_tensors_through_the_host(on_staged_gpus):
    for is_graph in False, True:
        tensorflow_ops.check_collectives(is_graph, rounds=2)
    if HAS_VARIABLES:
        tensorflow_ops.check_variables()
    assert count("live_streams") == count("nccl_calls") == 0
