"""The real jobs on whose ranks the bodies of these tests run."""

import pytest
from own_job import clean_environment
from shared_job import SharedJob


def serve(slots):
    job = SharedJob(slots, clean_environment(OMP_NUM_THREADS="1"), module="horovod.mxnet")
    yield job
    job.finish()


@pytest.fixture(scope="session")
def on_two_ranks():
    yield from serve((2,))


@pytest.fixture(scope="session")
def on_three_ranks():
    """On two hosts, so that both shared memory and TCP take part."""
    yield from serve((2, 1))
