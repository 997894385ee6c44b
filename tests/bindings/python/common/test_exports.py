"""The names and signatures that scripts written for Horovod rely on."""

import importlib
import inspect
import pickle
import shutil
import sys
from pathlib import Path

import pytest
from own_job import run_command, run_without_launcher

import horovod.data
import horovod.torch as hvd
from horovod.common import exceptions, util

SET, CODEC = "process_set=GLOBAL", "compression=NONE"
SCALES = "prescale_factor=1.0, postscale_factor=1.0"
QUERIES = (
    "shutdown is_initialized stop_timeline size local_size cross_size rank local_rank cross_rank "
    "is_homogeneous mpi_threads_supported mpi_enabled mpi_built gloo_enabled gloo_built nccl_built "
    "ddl_built ccl_built cuda_built rocm_built"
)
OPERATIONS = {
    QUERIES: "",
    "init": "comm=None, process_sets=None",
    "start_timeline": "file_path, mark_cycles=False",
    "ProcessSet": "ranks_or_comm",
    "add_process_set remove_process_set": "process_set",
    "allreduce": f"tensor, average=None, name=None, {CODEC}, op=None, {SCALES}, {SET}",
    "allreduce_ allreduce_async allreduce_async_": (
        f"tensor, average=None, name=None, op=None, {SCALES}, {SET}"
    ),
    "grouped_allreduce": f"tensors, average=None, name=None, {CODEC}, op=None, {SCALES}, {SET}",
    "grouped_allreduce_ grouped_allreduce_async grouped_allreduce_async_": (
        f"tensors, average=None, name=None, op=None, {SCALES}, {SET}"
    ),
    "sparse_allreduce_async": f"tensor, name, op, {SET}",
    "allgather allgather_async": f"tensor, name=None, {SET}",
    "grouped_allgather grouped_allgather_async": f"tensors, name=None, {SET}",
    "broadcast broadcast_ broadcast_async broadcast_async_": f"tensor, root_rank, name=None, {SET}",
    "alltoall alltoall_async": f"tensor, splits=None, name=None, {SET}",
    "reducescatter": f"tensor, name=None, {CODEC}, op=0, {SET}, {SCALES}",
    "reducescatter_async": f"tensor, name=None, op=0, {SET}, {SCALES}",
    "grouped_reducescatter": f"tensors, name=None, {CODEC}, op=0, {SET}, {SCALES}",
    "grouped_reducescatter_async": f"tensors, name=None, op=0, {SET}, {SCALES}",
    "send send_async": f"tensor, dst, name=None, {SET}",
    "recv recv_async": f"tensor, src, name=None, {SET}",
    "poll synchronize": "handle",
    "join": "device=-1",
    "barrier": SET,
}
SIGNATURES = {
    "mpi_ops": OPERATIONS,
    "functions": {
        "broadcast_parameters": "params, root_rank",
        "broadcast_optimizer_state": "optimizer, root_rank, model=None",
        "broadcast_object": f"obj, root_rank=0, name=None, {SET}",
        "allgather_object": "obj, name=None",
    },
    "optimizer": {
        "DistributedOptimizer": (
            f"optimizer, named_parameters=None, {CODEC}, backward_passes_per_step=1, op=0, "
            "gradient_predivide_factor=1.0, num_groups=0, groups=None, sparse_as_dense=False, "
            + SET
        )
    },
}


def signature_of(function):
    def show(parameter):
        if parameter.default is parameter.empty:
            return parameter.name
        names = {hvd.global_process_set: "GLOBAL", hvd.Compression.none: "NONE"}
        return f"{parameter.name}={names.get(parameter.default, parameter.default)}"

    return ", ".join(map(show, inspect.signature(function).parameters.values()))


@pytest.mark.parametrize("home", SIGNATURES)
def test_each_function_is_in_its_home_with_horovods_signature(home):
    module = importlib.import_module(f"horovod.torch.{home}")
    expected = {name: text for names, text in SIGNATURES[home].items() for name in names.split()}
    assert {name: signature_of(getattr(module, name)) for name in expected} == expected
    assert [name for name in expected if getattr(hvd, name) is not getattr(module, name)] == []
    assert expected.keys() <= set(hvd.__all__)


def test_sync_batch_norm_takes_horovods_arguments_before_those_of_newer_pytorches():
    layer = importlib.import_module("horovod.torch.sync_batch_norm").SyncBatchNorm
    assert layer is hvd.SyncBatchNorm
    expected = "num_features, eps=1e-05, momentum=0.1, affine=True, track_running_stats=True"
    assert signature_of(layer).startswith(expected)


def test_the_constants_and_compressors():
    for home in (hvd, hvd.mpi_ops):
        ops = [home.Average, home.Sum, home.Adasum, home.Min, home.Max, home.Product]
        assert [(type(op), op) for op in ops] == [(int, value) for value in range(6)]
    assert hvd.Compression.none is hvd.compression.NoneCompressor
    assert hvd.Compression.fp16 is hvd.compression.FP16Compressor
    assert hvd.compression.Compressor in hvd.Compression.fp16.__mro__


def test_the_exceptions():
    assert hvd.HorovodInternalError is exceptions.HorovodInternalError
    assert issubclass(hvd.HorovodInternalError, RuntimeError)
    interrupt = pickle.loads(pickle.dumps(exceptions.HostsUpdatedInterrupt(True)))
    assert (isinstance(interrupt, RuntimeError), interrupt.skip_sync) == (True, True)
    error = exceptions.HorovodVersionMismatchError("torch", "2.1", "1.13")
    assert isinstance(error, ImportError)
    assert (error.name, error.version, error.installed_version) == ("torch", "2.1", "1.13")


def test_every_public_name_has_a_docstring_and_the_package_is_typed():
    public = [getattr(module, name) for module in (hvd, horovod.data) for name in module.__all__]
    public += [each for name, each in vars(util).items() if name.islower() and name[0] != "_"]
    for owner in filter(inspect.isclass, list(public)):
        public += [each for name, each in vars(owner).items() if not name.startswith("_")]
    assert [each for each in public if callable(each) and not each.__doc__] == []
    assert Path(horovod.__file__).with_name("py.typed").exists()


def test_what_the_queries_say_before_and_after_init():
    result = run_without_launcher("""
        os.environ["HOROVOD_FORCE_NCCL"] = "/no/such"
        from horovod.common.capabilities import *
        from horovod.common.process_sets import global_process_set as everybody, remove_process_set
        from horovod.common.waiting import join

        def outcome(call):
            try:
                return call()
            except Exception as error:
                assert "not been initialized" in str(error) or "MPI is not enabled" in str(error)
                return type(error).__name__

        print(gloo_built(), nccl_built(), ddl_built(), ccl_built(), cuda_built(), rocm_built())
        for _ in range(2):
            print(gloo_enabled(), mpi_enabled(), outcome(mpi_threads_supported), everybody.ranks)
            queries = rank, size, local_rank, local_size, cross_rank, cross_size, is_homogeneous
            print(*map(outcome, queries))
            changes = lambda: remove_process_set(everybody), lambda: add_process_set([])
            print(*map(outcome, [barrier, join, *changes[: 2 - is_initialized()]]))
            init()
    """)
    assert result.stdout.splitlines() == [
        "True 0 False False False False",
        "False False ValueError []",
        " ".join(["ValueError"] * 7),
        "PermanentHorovodInternalError PermanentHorovodInternalError ValueError ValueError",
        "True False ValueError [0]",
        "0 1 0 1 0 1 True",
        "None 0 False",
    ], result.stderr


def test_a_missing_extension_is_an_import_error(tmp_path):
    without_binaries = shutil.ignore_patterns("*.so*", "__pycache__")
    shutil.copytree(Path(horovod.__file__).parent, tmp_path / "horovod", ignore=without_binaries)
    command = [sys.executable, "-S", "-c", "import horovod.torch"]
    error = run_command(command, PYTHONPATH=str(tmp_path)).stderr.splitlines()[-1]
    assert error.startswith(("ImportError: ", "ModuleNotFoundError: "))
    assert "_native" in error
