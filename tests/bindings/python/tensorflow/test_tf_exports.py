"""The names and signatures that scripts rely on, and what importing the module does."""

import importlib
import inspect
import sys
import textwrap

import pytest
import tensorflow as tf
from launcher_harness import run
from own_job import clean_environment, run_command
from tf_modes import QUIET

import horovod.tensorflow as hvd
from horovod.common import exports

SET, CODEC, SCOPE = "process_set=GLOBAL", "compression=NONE", "ignore_name_scope=False"
SCALES = "prescale_factor=1.0, postscale_factor=1.0"
DEVICES = "device_dense='', device_sparse=''"
TAPE = (
    f"gradtape, {DEVICES}, {CODEC}, sparse_as_dense=False, op=0, gradient_predivide_factor=1.0, "
    f"num_groups=0, groups=None, {SET}"
)
SIGNATURES = {
    "allreduce": (
        f"tensor, average=None, {DEVICES}, {CODEC}, op=None, {SCALES}, name=None, {SET}, {SCOPE}"
    ),
    "grouped_allreduce": (
        f"tensors, average=None, {DEVICES}, {CODEC}, op=None, {SCALES}, {SET}, {SCOPE}, name=None"
    ),
    "allgather": f"tensor, name=None, {SCOPE}, {SET}",
    "grouped_allgather": f"tensors, name=None, {SCOPE}, {SET}",
    "broadcast": f"tensor, root_rank, name=None, {SCOPE}, {SET}",
    "broadcast_": f"variables, root_rank, name=None, {SET}",
    "alltoall": f"tensor, splits=None, name=None, {SCOPE}, {SET}",
    "reducescatter": f"tensor, device_dense='', {CODEC}, op=0, name=None, {SET}, {SCOPE}, {SCALES}",
    "grouped_reducescatter": f"tensors, device_dense='', {CODEC}, op=0, {SET}, {SCALES}",
    "join": "",
    "size_op process_set_included_op": "process_set_id=0, name=None",
    "rank_op local_rank_op local_size_op": "name=None",
    "broadcast_variables": f"variables, root_rank, {SET}, inplace=False",
    "broadcast_global_variables": "root_rank",
    "BroadcastGlobalVariablesHook": "root_rank, device=''",
    "broadcast_object": f"obj, root_rank=0, session=None, name=None, {SET}",
    "allgather_object": f"obj, session=None, name=None, {SET}",
    "broadcast_object_fn": f"root_rank=0, session=None, name=None, {SET}",
    "DistributedOptimizer": (
        f"optimizer, name=None, use_locking=False, {DEVICES}, {CODEC}, sparse_as_dense=False, "
        "backward_passes_per_step=1, op=0, gradient_predivide_factor=1.0, "
        f"average_aggregated_gradients=False, num_groups=0, groups=None, {SET}, "
        "scale_local_gradients=True"
    ),
    "DistributedGradientTape": f"{TAPE}, scale_local_gradients=True",
    "PartialDistributedGradientTape": f"{TAPE}, local_layers=None, scale_local_gradients=True",
}


def describe(parameter):
    if parameter.default is parameter.empty:
        return parameter.name
    known = {id(hvd.global_process_set): "GLOBAL", id(hvd.Compression.none): "NONE"}
    return f"{parameter.name}={known.get(id(parameter.default), repr(parameter.default))}"


@pytest.mark.parametrize("names", SIGNATURES)
def test_signatures_are_horovods(names):
    for name in names.split():
        parameters = inspect.signature(getattr(hvd, name)).parameters.values()
        assert ", ".join(map(describe, parameters)) == SIGNATURES[names]
        assert name in hvd.__all__


def test_the_shared_names_and_the_semi_private_ones_are_there():
    assert all(getattr(hvd, name) is getattr(exports, name) for name in exports.__all__)
    assert not any(
        hasattr(hvd, name) for name in ("barrier", "synchronize", "HorovodInternalError")
    )
    assert hvd._executing_eagerly() is hvd.util._executing_eagerly() is True
    with tf.Graph().as_default():
        assert not hvd._executing_eagerly()
    assert hvd.gpu_available("tensorflow") == bool(hvd.cuda_built() or hvd.rocm_built())
    assert hvd.functions.broadcast_variables is hvd.broadcast_variables
    assert hvd.compression.Compressor in hvd.Compression.fp16.__mro__


def test_the_data_service_says_that_it_is_left_out():
    with pytest.raises(ImportError, match=r"tf\.data service is left out"):
        importlib.import_module("horovod.tensorflow.data.compute_service")


def python(source):
    return [sys.executable, "-c", textwrap.dedent(source)]


def test_imports_that_cannot_work_say_why_and_a_good_one_leaves_the_devices_alone():
    program = """
        import os, tensorflow as tf

        def refusal():
            try:
                import horovod.tensorflow
            except Exception as error:
                print(type(error).__name__, error)

        version, tf.__version__ = tf.__version__, "2.7.4"
        refusal()
        tf.__version__, os.environ["HOROVOD_TF_GPU_STAGING"] = version, "maybe"
        refusal()
        os.environ["HOROVOD_TF_GPU_STAGING"] = "Off"
        import horovod.tensorflow as hvd
        hvd.init()
        tf.config.set_visible_devices([], "GPU")
        tf.config.threading.set_inter_op_parallelism_threads(1)
        print(hvd.size(), hvd.allreduce(tf.constant(3)).numpy())
    """
    result = run_command(python(program), **QUIET)
    old, switch, alone = result.stdout.splitlines()
    assert old.startswith("ImportError horovod.tensorflow needs TensorFlow 2.8 or later")
    assert switch.startswith("ValueError HOROVOD_TF_GPU_STAGING must be")
    assert (alone, result.returncode) == ("1 3", 0)


def test_a_death_ends_a_graph_on_gloo_with_its_cause_and_one_thread_is_enough():
    program = """
        import os, signal, tensorflow as tf
        tf.config.threading.set_inter_op_parallelism_threads(1)
        import horovod.tensorflow as hvd

        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        hvd.init()
        names = "abcd"[:: 1 if hvd.rank() else -1]
        step = tf.function(
            lambda: tf.add_n([hvd.allreduce(1, op=hvd.Sum, name=name) for name in names]),
            autograph=False,
        )
        print("total", int(step()), flush=True)
        hvd.allgather_object(None)
        if hvd.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            step()
        except tf.errors.UnknownError as error:
            print("error", error.message.replace("\\n", " "), flush=True)
    """
    result = run("-np", "2", *python(program), env=clean_environment(**QUIET, HOROVOD_SHM="0"))
    lines = result.stdout.decode().splitlines()
    assert sum(line.endswith("total 8") for line in lines) == 2
    (error,) = (line for line in lines if ":error" in line)
    assert "HorovodAllreduce failed" in error
    assert "rank 1" in error
