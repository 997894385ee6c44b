"""One job of two ranks for each backend of the installed Keras, in which the tests' bodies run."""

import contextlib
import functools

import pytest
from keras_stack import (
    BACKENDS,
    IS_KERAS_2,
    KERAS_VERSION,
    USES_TF_KERAS,
    environment_for,
    slow_except,
)
from shared_job import SharedJob

collect_ignore = ["test_keras_3.py" if IS_KERAS_2 else "test_keras_2.py"]
# The example imports `keras`, and saves in the format of 2.13 and later.
collect_ignore += ["test_keras_mnist.py"] if USES_TF_KERAS or KERAS_VERSION < (2, 13) else []
QUICKEST = "tensorflow" if IS_KERAS_2 else "torch"


@pytest.fixture(scope="session")
def keras_job():
    with contextlib.ExitStack() as endings:

        @functools.lru_cache(maxsize=None)
        def start(backend, size):
            job = SharedJob((size,), environment_for(backend), module="horovod.keras")
            endings.callback(job.finish)
            return job

        yield lambda backend, size=2: start(backend, size)


@pytest.fixture(params=BACKENDS)
def on_keras(request, keras_job):
    """Each backend."""
    return keras_job(request.param)


@pytest.fixture(params=slow_except(QUICKEST))
def on_quickest_keras(request, keras_job):
    """Each backend too, but those that must compile a step are left to the slow tests."""
    return keras_job(request.param)


@pytest.fixture
def on_one_keras(keras_job):
    """For tests that do not depend on the backend."""
    return keras_job(QUICKEST)


@pytest.fixture
def on_tf_keras(keras_job):
    return keras_job("tensorflow")


@pytest.fixture
def on_torch_keras(keras_job):
    return keras_job("torch")


@pytest.fixture
def on_jax_keras(keras_job):
    return keras_job("jax")
