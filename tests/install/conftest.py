"""The packages that all tests of installing share."""

import pytest
from installing import CHECKOUT, run


@pytest.fixture(scope="session")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages") / "dist"
    run(CHECKOUT / "scripts/wheel", folder)
    return folder


@pytest.fixture(scope="session")
def wheel(dist):
    (only,) = dist.glob("*.whl")
    return only
