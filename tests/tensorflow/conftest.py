"""The jobs that the TensorFlow tests share, since importing it takes each rank seconds."""

import pytest
from own_job import clean_environment
from shared_job import SharedJob
from tf_modes import QUIET


def _job(ranks):
    job = SharedJob((ranks,), clean_environment(**QUIET), module="horovod.tensorflow")
    yield job
    job.finish()


@pytest.fixture(scope="session")
def on_two_ranks():
    yield from _job(2)


@pytest.fixture(scope="session")
def on_three_ranks():
    yield from _job(3)


@pytest.fixture(params=["eager", "function", "session"])
def mode(request):
    return request.param
