"""One job of two ranks for each backend of the installed Keras, in which the tests' bodies run."""

import contextlib
import functools

import pytest
from keras_stack import BACKENDS, IS_KERAS_2, environment_for
from shared_job import SharedJob

collect_ignore = ["test_keras_3.py" if IS_KERAS_2 else "test_keras_2.py"]


@pytest.fixture(scope="package")
def keras_job():
    with contextlib.ExitStack() as endings:

        @functools.lru_cache(maxsize=None)
        def find(backend):
            job = SharedJob((2,), environment_for(backend), module="horovod.keras")
            endings.callback(job.finish)
            return job

        yield find


@pytest.fixture(params=BACKENDS)
def on_keras(request, keras_job):
    """Each backend."""
    return keras_job(request.param)


@pytest.fixture
def on_one_keras(keras_job):
    """For what no backend has a part in: the one that starts a step soonest."""
    return keras_job("torch" if "torch" in BACKENDS else "tensorflow")


@pytest.fixture
def on_tf_keras(keras_job):
    return keras_job("tensorflow")


@pytest.fixture
def on_torch_keras(keras_job):
    return keras_job("torch")


@pytest.fixture
def on_jax_keras(keras_job):
    return keras_job("jax")
