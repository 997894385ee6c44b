"""The real jobs on whose ranks the bodies of tests run.

Importing PyTorch takes each rank seconds, so tests share a job for each backend and layout. A test
asks for this with one of the `on_` fixtures; its other arguments reach the ranks as pickles.

Put no Python file directly into `python/`. pytest would add that folder to `sys.path`, and where a
framework is missing, the test folder of the same name would be imported in its place.
"""

import contextlib
import functools

import pytest
import simulated_cuda
from own_job import clean_environment
from shared_job import SharedJob

# These need environments of their own, and are collected only when they are named.
collect_ignore = ["python/integrations", "python/mxnet"]

LAYOUTS = {
    "shm-2ranks": ((2,), "shm"),
    "shm-3ranks": ((3,), "shm"),
    "gloo-2ranks": ((2,), "gloo"),
    "gloo-3ranks": ((3,), "gloo"),
    "two_hosts-4ranks": ((2, 2), "shm"),
}


@pytest.fixture(scope="session")
def shared_job():
    """Returns a function that gives the shared job with the given ranks on each host."""
    with contextlib.ExitStack() as endings:

        @functools.lru_cache(maxsize=None)
        def find(slots, backend):
            variables = {"HOROVOD_SHM": "0"} if backend == "gloo" else {}
            job = SharedJob(slots, clean_environment(**variables))
            endings.callback(job.finish)
            return job

        yield find


@pytest.fixture(scope="session", params=[2, 3], ids="{}ranks".format)
def on_every_rank(request, backend, shared_job):
    """2 and 3 ranks of one host, on each backend."""
    return shared_job((request.param,), backend)


@pytest.fixture
def on_two_hosts(shared_job):
    """4 ranks: shared memory within each host, and TCP between them."""
    return shared_job((2, 2), "shm")


@pytest.fixture(params=LAYOUTS)
def on_every_layout(request, shared_job):
    """The jobs of both fixtures above."""
    return shared_job(*LAYOUTS[request.param])


@pytest.fixture(params=["shm-2ranks", "gloo-2ranks", "two_hosts-4ranks"])
def on_every_backend(request, shared_job):
    """One job for each backend. Its size is a power of two."""
    return shared_job(*LAYOUTS[request.param])


@pytest.fixture
def on_two_ranks(shared_job):
    """For tests that do not depend on the backend."""
    return shared_job((2,), "shm")


@pytest.fixture(scope="session")
def shared_gpu_job():
    """Gives the job with so many ranks on simulated GPUs. It lasts for the session."""
    with contextlib.ExitStack() as endings:

        @functools.lru_cache(maxsize=None)
        def find(ranks, completion):
            variables = simulated_cuda.environment()
            if completion == "async":
                variables["HOROVOD_ENABLE_ASYNC_COMPLETION"] = "1"
            job = SharedJob((ranks,), clean_environment(**variables))
            endings.callback(job.finish)
            return job

        yield find


@pytest.fixture
def on_one_gpu(shared_gpu_job):
    """For tests of stream order: waiting for an operation does not make the host wait."""
    return shared_gpu_job(1, "async")


@pytest.fixture(params=["default", "async"])
def on_two_gpus(request, shared_gpu_job):
    """Without and with HOROVOD_ENABLE_ASYNC_COMPLETION=1."""
    return shared_gpu_job(2, request.param)
