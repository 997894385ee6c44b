"""A Python process on a test host that runs the bodies of tests, as a Spark or Ray driver.

The bodies share it, since those systems take long to start.
"""

import contextlib
import os
import pickle
import select
import subprocess
import sys
import traceback

import cloudpickle

LOG = "driver.log"


class DriverProcess:
    """For a fixture whose name starts with `on_`."""

    def __init__(self, host, **options):
        self.host = host
        command = host.command("sh", "-c", f'exec python "$0" 2>>{LOG}', __file__, **options)
        self._process = subprocess.Popen(**command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def call(self, function, hang_guard=180):
        self._process.stdin.write(cloudpickle.dumps(function))
        self._process.stdin.flush()
        trace, result = "the driver hangs, or has died", None
        # Starting many interpreters takes long on a busy machine.
        if select.select([self._process.stdout], [], [], 3 * hang_guard)[0]:
            with contextlib.suppress(EOFError):
                trace, result = pickle.load(self._process.stdout)
        assert not trace, f"{self.host.path(LOG).read_text(errors='replace')[-6000:]}\n{trace}"
        return result

    def close(self):
        self._process.stdin.close()
        self._process.stdout.close()


def job_processes(host):
    """The processes that horovodrun is or has started."""
    marks = ("horovodrun", "hvd-", "horovod.runner.")
    return [
        each
        for each in host.processes()
        if any(mark in " ".join([each.name, *each.arguments]) for mark in marks)
    ]


def serve():
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.path.pop(0)  # Whatever the tests define must be pickled by value, as from a user's script.
    while requests.peek(1):
        try:
            answer = "", pickle.load(requests)()
        except BaseException:
            answer = traceback.format_exc(), None
        answers.write(cloudpickle.dumps(answer))
        answers.flush()


if __name__ == "__main__":
    serve()
