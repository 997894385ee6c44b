"""TensorFlow's tensors on its GPU 0. The tests of TensorFlow use these functions too."""

import os

import numpy as np
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import horovod.tensorflow as hvd
from gpu_check import marks

IS_REHEARSAL = "GPU_CHECK_REHEARSAL" in os.environ


def own_values(rank, rows):
    return np.arange(3.0 * rows, dtype="float32").reshape(rows, 3) % 100 + rank


def queue_copy(tensor):
    """A kernel that may not have run yet when the next op starts."""
    return tf.raw_ops.DeepCopy(x=tensor)


def check_collectives(is_graph, produce=queue_copy, rounds=3):
    """Each input is being written, and memory is being reused, as the ops start and end."""
    rank, size = hvd.rank(), hvd.size()

    def collect(even, uneven):
        with tf.device("/GPU:0"):
            results = [
                hvd.allreduce(produce(even), op=hvd.Sum),
                *hvd.grouped_allreduce([produce(even), produce(even)], op=hvd.Max),
                hvd.allgather(produce(uneven)),
                *hvd.grouped_allgather([produce(uneven), produce(even)]),
                hvd.broadcast(produce(even), size - 1),
                hvd.alltoall(produce(even)),
                hvd.reducescatter(produce(even), op=hvd.Sum),
                *hvd.grouped_reducescatter([produce(even)], op=hvd.Sum, postscale_factor=2),
                hvd.allreduce(hvd.allgather(produce(uneven)), op=hvd.Min),
            ]
            return list(map(queue_copy, results)), hvd.join(), hvd.size_op()

    run = tf.function(collect, autograph=False) if is_graph else collect
    for rows in [size * 10**power for power in range(rounds)]:
        even = [own_values(each, rows) for each in range(size)]
        uneven = [own_values(each, each * rows) for each in range(size)]
        results, _, count = run(tf.constant(even[rank]), tf.constant(uneven[rank]))
        share, gathered = np.split(sum(even), size)[rank], np.concatenate(uneven)
        dealt = np.concatenate([np.split(each, size)[rank] for each in even])
        reduced, last = [sum(even), even[-1], even[-1]], even[-1]
        expected = *reduced, gathered, gathered, np.concatenate(even), last, dealt, share, 2 * share
        assert (len(results), count) == (len(expected) + 1, size)
        for result, reference in zip(results, (*expected, gathered)):
            assert "GPU:0" in result.device
            assert_array_equal(result, reference)


def check_variables():
    for inplace in False, True:
        with tf.device("/GPU:0"):
            variable = tf.Variable(queue_copy(own_values(hvd.rank(), 4)))
            before = variable.read_value()
        hvd.broadcast_variables([variable], hvd.size() - 1, inplace=inplace)
        assert "GPU:0" in variable.device
        assert_array_equal(variable, own_values(hvd.size() - 1, 4))
        assert_array_equal(before, own_values(hvd.rank(), 4))


def check_training(is_compiled):
    """Steps of least squares, against NumPy on all ranks' rows."""
    rows = [own_values(rank, 8) / 100 for rank in range(hvd.size())]
    weights = tf.Variable(tf.ones((3, 1)))

    @tf.function(jit_compile=is_compiled)
    def step(batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((batch @ weights) ** 2) / 2
        weights.assign_sub(hvd.DistributedGradientTape(tape).gradient(loss, weights))

    everything, expected = np.concatenate(rows), np.ones((3, 1))
    for _ in range(20):
        step(rows[hvd.rank()])
        expected -= everything.T @ everything @ expected / len(everything)
    assert_allclose(weights, expected, atol=1e-4)


def produce_slowly(tensor):
    busy = tf.random.uniform((4096, 4096))
    return tensor + tf.minimum(tf.reduce_min(busy @ busy), 0)


def join():
    if IS_REHEARSAL:
        # That device goes by the local rank, also where the ranks share one GPU.
        os.environ["SIMULATED_GPU_DEVICES"] = os.environ["HOROVOD_SIZE"]
        import tf_simulated_gpu  # noqa: F401
    hvd.init()


def check_all():
    if IS_REHEARSAL:
        rehearse()
        return
    if not tf.test.is_built_with_cuda():
        raise marks.LeftOutError("this TensorFlow is built without CUDA")
    gpus = tf.config.list_physical_devices("GPU")
    assert gpus, "this TensorFlow sees no GPU"
    own = gpus[hvd.local_rank() % len(gpus)]
    tf.config.set_visible_devices(own, "GPU")
    tf.config.experimental.set_memory_growth(own, True)
    tf.config.experimental.enable_tensor_float_32_execution(False)
    for is_graph in False, True:
        check_collectives(is_graph, produce_slowly, rounds=6)
        check_training(is_compiled=is_graph)
    check_variables()


def rehearse():
    if hvd.rank() == 0:
        marks.write(marks.NOTE, "Training and XLA run on the CPU, since they need real kernels")
    for is_graph in False, True:
        check_collectives(is_graph)
        with tf.device("/CPU:0"):
            check_training(is_compiled=is_graph)
    check_variables()
