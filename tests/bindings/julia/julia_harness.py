"""Runs Julia programs that use bindings/julia, alone or as the ranks of a real job."""

import os
import subprocess
import sys
from pathlib import Path

import launcher_harness
from launcher_harness import CHECKOUT

HERE = Path(__file__).parent
PACKAGE = CHECKOUT / "bindings" / "julia"
JULIA = os.environ.get("HVD_TEST_JULIA") or str(Path(sys.executable).parent / "julia")
HANG_GUARD = 240  # Julia compiles as it goes.


def environment(**variables):
    """Free of the developer's settings and ~/.julia. The last colon keeps Julia's own caches."""
    inherited = {
        key: value
        for key, value in os.environ.items()
        if not key.startswith(("HOROVOD_", "JULIA_"))
    }
    depot = os.environ.get("HVD_TEST_JULIA_DEPOT") or Path(sys.prefix) / "julia-depot"
    return {
        **inherited,
        "JULIA_DEPOT_PATH": f"{depot}:",
        "JULIA_LOAD_PATH": f"{PACKAGE}:@stdlib",
        "OPENBLAS_NUM_THREADS": "1",
        **variables,
    }


def julia(*arguments):
    """A command. Unoptimized code compiles sooner, and still uses the caches of optimized code."""
    return [JULIA, "--startup-file=no", "-O0", *map(str, arguments)]


def run_alone(*arguments, **variables):
    return subprocess.run(
        julia(*arguments),
        env=environment(**variables),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=HANG_GUARD,
        check=False,
    )


def run_job(ranks, *arguments, launcher=(), **variables):
    """Runs `julia arguments...` on each rank, with `launcher` as more options of horovodrun."""
    command = ("-np", str(ranks), *launcher, *julia(*arguments))
    return launcher_harness.run(*command, env=environment(**variables), timeout=HANG_GUARD)


def assert_success(result):
    assert result.returncode == 0, (result.stdout + result.stderr).decode(errors="replace")
