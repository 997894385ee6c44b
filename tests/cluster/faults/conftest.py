"""These tests mostly wait, and each has a cluster of its own, so they run side by side.

The first to run starts all that are selected. So they take parameters, but no fixtures.
"""

from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

pytest.register_assert_rewrite("fault_injection")

AT_ONCE = 8
OUTCOMES = pytest.StashKey()
POOL = pytest.StashKey()


def arguments_of(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def is_shared(item):
    return item.path.parent == Path(__file__).parent and not getattr(item.obj, "runs_alone", False)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    stash = pyfuncitem.session.stash
    if not is_shared(pyfuncitem):
        wait(stash.get(OUTCOMES, {}).values())
        return None
    if OUTCOMES not in stash:
        pool = stash[POOL] = ThreadPoolExecutor(AT_ONCE)
        items = filter(is_shared, pyfuncitem.session.items)
        stash[OUTCOMES] = {item: pool.submit(item.obj, **arguments_of(item)) for item in items}
    stash[OUTCOMES][pyfuncitem].result()
    return True


def pytest_sessionfinish(session):
    for outcome in session.stash.get(OUTCOMES, {}).values():
        outcome.cancel()
    if POOL in session.stash:
        session.stash[POOL].shutdown()
