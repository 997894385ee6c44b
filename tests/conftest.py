"""What the Python tests of several folders share."""

import os

import pytest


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
