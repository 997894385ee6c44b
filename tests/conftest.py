"""What the Python tests of several folders share."""

import functools
import inspect
import os

import cloudpickle
import pytest
from launcher_harness import HANG_GUARD

SLOW_HANG_GUARD = 1800


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run only the tests marked as slow")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: a full-size case, which only scripts/test-slow runs")


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        return (item.get_closest_marker("slow") is not None) == config.getoption("--slow")

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.fixture(scope="session", params=["shm", "gloo"])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def environment(backend):
    """The variables for a job on `backend`, free of any Horovod setting of the developer's."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("HOROVOD_")}
    return {**inherited, "HOROVOD_SHM": "0"} if backend == "gloo" else inherited


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs the body of a test on the ranks of its `on_` fixture, which is a SharedJob."""
    jobs = [each for name, each in pyfuncitem.funcargs.items() if name.startswith("on_")]
    if not jobs:
        return None
    (job,) = jobs
    names = inspect.signature(pyfuncitem.obj).parameters
    arguments = {
        name: None if name.startswith("on_") else pyfuncitem.funcargs[name] for name in names
    }
    # By value, so that the ranks run pytest's rewritten asserts, which show what differed.
    cloudpickle.register_pickle_by_value(pyfuncitem.module)
    hang_guard = SLOW_HANG_GUARD if pyfuncitem.get_closest_marker("slow") else HANG_GUARD
    job.call(functools.partial(pyfuncitem.obj, **arguments), hang_guard)
    return True
