"""Jobs whose ranks import no framework."""

import pytest
from own_job import clean_environment
from shared_job import SharedJob


@pytest.fixture(scope="session", params=[(3,), (1, 1)], ids=["shm-3ranks", "two_hosts-2ranks"])
def on_numpy(request):
    job = SharedJob(request.param, clean_environment(), module="horovod.numpy")
    yield job
    job.finish()
