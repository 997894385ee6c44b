"""Runs the body of a test on every rank of a real job.

Importing PyTorch takes each rank seconds, so tests share one job for each backend and size. A test
asks for this with the fixture `on_every_rank`; its other arguments reach the ranks as pickles.
"""

import functools
import inspect

import cloudpickle
import pytest
from shared_job import SharedJob


@pytest.fixture(scope="session", params=[2, 3], ids="{}ranks".format)
def on_every_rank(request, environment):
    job = SharedJob(request.param, environment)
    yield job
    job.finish()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    job = pyfuncitem.funcargs.get("on_every_rank")
    if job is None:
        return None
    names = inspect.signature(pyfuncitem.function).parameters
    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    # By value, so that the ranks run pytest's rewritten asserts, which show what differed.
    cloudpickle.register_pickle_by_value(pyfuncitem.module)
    job.call(functools.partial(pyfuncitem.function, **arguments))
    return True
