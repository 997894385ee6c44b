import subprocess

import julia_harness
import pytest


@pytest.fixture(scope="session", autouse=True)
def _precompiled_package():
    """Precompile once, so that the ranks neither wait for Julia's lock nor print about it."""
    subprocess.run(
        [julia_harness.JULIA, "--startup-file=no", "-e", "import Horovod"],
        env=julia_harness.environment(),
        timeout=julia_harness.HANG_GUARD,
        check=True,
    )
