"""The helpers that programs import from inside Horovod."""

import os

import pytest
from own_job import run_without_launcher

from horovod.common import util
from horovod.runner.common.util import secret, timeout
from horovod.runner.common.util.env import get_env_rank_and_size
from horovod.runner.util.threads import in_thread


def test_in_thread_starts_its_target():
    results = []
    thread = in_thread(results.append, (7,), name="helper")
    thread.join()
    assert (results, thread.name, thread.daemon) == ([7], "helper", True)
    with pytest.raises(ValueError, match="must be a tuple"):
        in_thread(results.append, 7)


@pytest.mark.parametrize("silent", [False, True])
def test_in_thread_swallows_exceptions_on_request(silent, monkeypatch):
    unhandled = []
    monkeypatch.setattr("threading.excepthook", unhandled.append)
    in_thread(lambda: 1 / 0, daemon=False, silent=silent).join()
    assert [each.exc_type for each in unhandled] == ([] if silent else [ZeroDivisionError])


def test_env_sets_variables_and_restores_them_even_after_an_error(monkeypatch):
    def read():
        return [os.environ.get(name) for name in ("CHANGED", "ADDED", "SKIPPED")]

    @util.env(CHANGED="new", ADDED="new", SKIPPED=None)
    def fail():
        raise KeyError(read())

    monkeypatch.setenv("CHANGED", "old")
    monkeypatch.setenv("SKIPPED", "old")
    with pytest.raises(KeyError, match=r"\['new', 'new', 'old'\]"):
        fail()
    assert read() == ["old", None, "old"]


def test_the_probes_import_no_framework():
    result = run_without_launcher("""
        os.environ["HOROVOD_FORCE_NCCL"] = "/no/such"
        import horovod.data
        from horovod.common import capabilities, util
        print(util.extension_available("torch", True), util.extension_available("runner"))
        print(util.extension_available("mxnet"), util.gpu_available("torch"))
        print(util.gloo_built(), util.nccl_built(), util.ddl_built(), util.ccl_built(verbose=True))
        print(util.mpi_built() is capabilities.mpi_built(), "torch" in sys.modules)
    """)
    expected = ["True False", "False False", "True 0 False False", "True False"]
    assert result.stdout.splitlines() == expected, result.stderr


def test_cache_calls_once_for_each_set_of_arguments():
    calls = []
    double = util._cache(lambda value: calls.append(value) or 2 * value)
    assert ([double(1), double(2), double(1)], calls) == ([2, 4, 2], [1, 2])


def test_versions_compare_by_number():
    for version in ("2.6", "2.6.0", "2.6.0+cpu", "2.6.0.post1", "2.10.0", "2.6.1rc0", "3"):
        assert util.is_version_greater_equal_than(version, "2.6.0"), version
    for version in ("2.5.99", "2", "2.6.0rc1", "2.6.0-rc1", "2.6.0.dev2021", "1.15.0"):
        assert not util.is_version_greater_equal_than(version, "2.6.0"), version
    for pair in [("2.6.0", "2.6"), (2.6, "2.6.0"), ("2.6.0", None), ("latest", "2.6.0")]:
        with pytest.raises(ValueError, match="version"):
            util.is_version_greater_equal_than(*pair)


def test_the_first_launcher_with_a_pair_of_variables_gives_the_rank(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    assert get_env_rank_and_size() == (0, 1)
    for rank, prefix in enumerate(["PMI", "OMPI_COMM_WORLD", "HOROVOD"]):
        os.environ[f"{prefix}_RANK"] = str(rank)
        with pytest.raises(RuntimeError, match=f"{prefix}_SIZE"):
            get_env_rank_and_size()
        os.environ[f"{prefix}_SIZE"] = "9"
        assert get_env_rank_and_size() == (rank, 9)


def test_each_secret_key_is_new():
    keys = {secret.make_secret_key() for _ in range(3)}
    assert [len(each) for each in keys] == [32] * 3


def test_a_timeout_names_the_activity_once_its_time_is_over():
    running, over = (timeout.Timeout(each, message="no {activity} yet") for each in (600, 0))
    running.check_time_out_for("ranks")
    assert 500 < running.remaining() <= 600
    assert (running.timed_out(), over.timed_out(), over.remaining()) == (False, True, 0)
    with pytest.raises(TimeoutError, match="no ranks yet"):
        over.check_time_out_for("ranks")
