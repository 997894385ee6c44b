"""The job on whose ranks the tests of horovod.jax run."""

import pytest
from own_job import clean_environment
from shared_job import SharedJob


@pytest.fixture(scope="session")
def on_jax():
    """Three ranks, so that shares are uneven and an average is not half of a sum."""
    environment = clean_environment(
        HOROVOD_REPLICA_CHECK="error",
        JAX_PLATFORMS="cpu",
        # Machine code is then made sooner. XLA still removes and reorders what it can.
        XLA_FLAGS="--xla_backend_optimization_level=0",
    )
    job = SharedJob((3,), environment, module="horovod.jax")
    yield job
    job.finish()
