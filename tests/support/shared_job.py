"""A job under horovodrun whose ranks run the functions that they are sent."""

import socket
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path

import cloudpickle
import pytest
from launcher_harness import HANG_GUARD, HOROVODRUN

RANK_PROGRAM = Path(__file__).with_name("shared_job_rank.py")
HOSTS = ("localhost", "127.0.0.1")
# Once a rank has failed, the others may be waiting for it in vain.
SECONDS_AFTER_FAILURE = 2
# An idle rank holds about 500 MB, so the jobs of a whole test run do not fit into memory together.
MAX_RUNNING_RANKS = 20
_running = []  # The job that was used last comes last.


class SharedJob:
    """Starts on first use. It starts again after a failure, which may have left the ranks out of
    step, and after it has made room for other jobs."""

    def __init__(self, slots, environment, prepare=None, module="horovod.torch"):
        """`slots` holds the number of ranks on each host: one or two, both on this machine."""
        self.size = sum(slots)
        self._hosts = ",".join(f"{host}:{count}" for host, count in zip(HOSTS, slots))
        self._environment = environment
        self._prepare = prepare
        self._module = module
        self._launcher = None
        self._ranks = []

    def call(self, function, hang_guard=HANG_GUARD):
        """Fails the test unless `function` returns on every rank."""
        self._make_room()
        try:
            if self._launcher is None:
                self._start()
                if self._prepare:
                    self.call(self._prepare)
            for rank in self._ranks:
                rank.send_bytes(cloudpickle.dumps(function))
            failures = self._collect_failures(hang_guard)
            if failures:
                pytest.fail("\n".join(failures), pytrace=False)
        except BaseException:
            self._kill()
            raise

    def finish(self):
        """Lets the ranks exit, which they must do cleanly after all that they have run."""
        if self._launcher is None:
            return
        try:
            for rank in self._ranks:
                rank.close()
            assert self._launcher.wait(HANG_GUARD) == 0
        finally:
            self._kill()

    def _make_room(self):
        _running[:] = [job for job in _running if job is not self and job._launcher is not None]
        while _running and sum(job.size for job in [*_running, self]) > MAX_RUNNING_RANKS:
            _running.pop(0).finish()
        _running.append(self)

    def _start(self):
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            address = f"{folder}/socket"
            listener.bind(address)
            listener.listen()
            program = sys.executable, RANK_PROGRAM, address, self._module
            # The output is inherited, so pytest shows it with the test that failed.
            self._launcher = subprocess.Popen(
                [HOROVODRUN, "-np", str(self.size), "-H", self._hosts, *program],
                env=self._environment,
                stdin=subprocess.DEVNULL,
            )
            deadline = time.monotonic() + HANG_GUARD
            while len(self._ranks) < self.size:
                assert self._launcher.poll() is None, "the job ended as it started"
                assert time.monotonic() < deadline, "the job did not start"
                if wait([listener], 0.1):
                    self._ranks.append(Connection(listener.accept()[0].detach()))
        self._ranks.sort(key=Connection.recv)
        for rank in self._ranks:
            rank.send(sys.path)

    def _collect_failures(self, hang_guard):
        busy, failures = list(self._ranks), []
        while busy and (ready := wait(busy, SECONDS_AFTER_FAILURE if failures else hang_guard)):
            for rank in ready:
                busy.remove(rank)
                try:
                    failure = rank.recv()
                except (EOFError, ConnectionError):
                    failure = "died"
                if failure:
                    failures.append(f"Rank {self._ranks.index(rank)}: {failure}")
        return failures + [f"Rank {self._ranks.index(rank)}: did not finish" for rank in busy]

    def _kill(self):
        if self._launcher is not None:
            self._launcher.kill()  # Its agent then ends the ranks.
            self._launcher.wait()
        for rank in self._ranks:
            rank.close()
        self._launcher, self._ranks = None, []
