"""The jobs that the TensorFlow tests share, since importing it takes each rank seconds."""

import pytest
from own_job import clean_environment
from shared_job import SharedJob
from tf_modes import QUIET

from horovod.tensorflow import library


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


@pytest.fixture(autouse=True)
def _skip_xla_where_it_cannot_call_us(request):
    if "xla" in request.node.nodeid.rpartition("/")[2] and not library.HAS_CUSTOM_CALLS:
        pytest.skip("XLA needs TensorFlow 2.13")


@pytest.fixture(params=["eager", "function", "session"])
def mode(request):
    return request.param
