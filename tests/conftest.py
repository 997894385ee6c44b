"""What the Python tests of several folders share."""

import os

import pytest


@pytest.fixture(scope="session", params=["shm", "gloo"])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def environment(backend):
    """The variables for a job on `backend`, free of any Horovod setting of the developer's."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("HOROVOD_")}
    return {**inherited, "HOROVOD_SHM": "0"} if backend == "gloo" else inherited
