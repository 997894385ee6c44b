"""Elastic jobs on this machine, whose workers change the list of hosts themselves."""

import ast
import os
import re
import shlex
import textwrap
import time
from pathlib import Path

from launcher_harness import HANG_GUARD, run
from own_job import clean_environment, python, python_path

from horovod.common.layout import rank, size

_PRELUDE = """\
from elastic_job import is_first_time, list_hosts, resize, tell
from horovod.common.elastic import ObjectState, run_fn

def elastic(train): return run_fn(train, lambda: (shutdown(), init()))
def make_state(**values): return ObjectState(broadcast_object, rank, **values)
def die(): os.kill(os.getpid(), signal.SIGKILL)
"""


def elastic_python(source):
    """Like `python`, with horovod.common.elastic at hand, which needs no PyTorch."""
    return python(_PRELUDE + textwrap.dedent(source))


def environment_in(folder):
    helpers = python_path(Path(__file__).parent)
    return clean_environment(PYTHONPATH=helpers, JOB_FOLDER=str(folder))


def run_elastic(folder, hosts, command, least=1):
    """Runs a job that starts on all of `hosts`, and must succeed."""
    (folder / "hosts").write_text(hosts.replace(",", "\n"))
    count = sum(int(host.split(":")[1]) for host in hosts.split(","))
    discovery = f"cat {shlex.quote(str(folder / 'hosts'))}"
    options = f"-np={count}", f"--min-np={least}", f"--host-discovery-script={discovery}"
    # Its workers start one after another, and each may import a framework.
    result = run(*options, *command, env=environment_in(folder), timeout=4 * HANG_GUARD)
    assert result.returncode == 0, result.stderr.decode()
    return result


def told(result):
    """The values that the workers passed to `tell`."""
    return list(map(ast.literal_eval, re.findall(r":told (.*)", result.stdout.decode())))


# The rest is for the workers.


def tell(value):
    print(f"told {value!r}")


def is_first_time(event):
    """True once in the whole job."""
    try:
        Path(os.environ["JOB_FOLDER"], event).mkdir()
    except FileExistsError:
        return False
    return True


def list_hosts(hosts):
    draft = Path(os.environ["JOB_FOLDER"], "draft")
    draft.write_text(hosts.replace(",", "\n"))
    draft.replace(draft.with_name("hosts"))


def resize(state, wanted, hosts=None):
    """Let workers join and leave until there are `wanted`."""
    if hosts and rank() == 0:
        list_hosts(hosts)
    while size() != wanted:
        state.check_host_updates()
        time.sleep(0.02)
