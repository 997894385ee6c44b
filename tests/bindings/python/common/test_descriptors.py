"""A rank that runs out of file descriptors is named, wherever in its set-up that happens."""

import itertools
import os

import pytest
from launcher_harness import run
from rank_report import program

SHORT_OF_DESCRIPTORS = """
    import resource
    if os.environ["HOROVOD_RANK"] == "0":
        limit = len(os.listdir("/proc/self/fd")) + int(sys.argv[1])
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    try:
        init()
        sum_of_ranks()
    except Exception as error:
        sys.exit(f"raised {error}")
"""


@pytest.mark.slow
def test_every_rank_hears_the_cause(environment):
    variables = {**environment, "HOROVOD_GLOO_TIMEOUT_SECONDS": "2"}
    # With fewer, the rank cannot even reach the server, and only it and the launcher can say why.
    for free in itertools.count(4):
        result = run("-np", "3", *program(SHORT_OF_DESCRIPTORS), str(free), env=variables)
        if result.returncode == 0:
            break
        errors = [line for line in os.fsdecode(result.stderr).splitlines() if ":raised " in line]
        assert len(errors) == 3, (free, result.stderr)
        assert all("file descriptors" in error for error in errors), (free, errors)
    assert free > 4
