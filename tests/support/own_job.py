"""Programs for tests that need a job of their own. Without PyTorch, they start in an instant."""

import os
import subprocess
import sys
import textwrap

from launcher_harness import HANG_GUARD, run

# horovod.torch exports these very functions.
PRELUDE = """\
import os, signal, sys, time
from horovod.common.exceptions import HorovodInternalError
from horovod.common.layout import *
from horovod.common.life_cycle import init, is_initialized, shutdown
from horovod.common.objects import allgather_object, broadcast_object
from horovod.common.process_sets import ProcessSet, add_process_set, list_process_sets
from horovod.common.timeline import start_timeline, stop_timeline
from horovod.common.waiting import barrier
"""


def python(source):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(source)]


def clean_environment(**variables):
    """Free of any Horovod setting of the developer's."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("HOROVOD_")}
    return {**inherited, **variables}


def python_path(*folders):
    """These, and then those of the developer's PYTHONPATH."""
    return os.pathsep.join(filter(None, (*map(str, folders), os.environ.get("PYTHONPATH"))))


def run_command(command, **variables):
    return subprocess.run(
        command,
        env=clean_environment(**variables),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=HANG_GUARD,
        check=False,
    )


def run_without_launcher(source, **variables):
    return run_command(python(source), **variables)


def run_on_two_ranks(source, **variables):
    return run("-np", "2", *python(source), env=clean_environment(**variables))
