"""The packages that all tests of installing share."""

import pytest
from installing import build_wheel


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    return build_wheel(tmp_path_factory.mktemp("packages") / "dist")


@pytest.fixture(scope="session")
def dist(wheel):
    return wheel.parent
