"""The caller's side of `horovod.run`: starts horovodrun, relays its output, reads the results."""

from __future__ import annotations

import codecs
import contextlib
import os
import pickle
import re
import selectors
import subprocess
import sys
from typing import Any

from horovod.runner import RankError, pickling
from horovod.runner.call_server import CallServer, Outcome
from horovod.runner.channel import (
    ADDRESSES_VARIABLE,
    PICKLE_PROTOCOL,
    PORT_VARIABLE,
    SECRET_VARIABLE,
)
from horovod.runner.executable import find_horovodrun

_BAD_USAGE = 2
_KEPT_CHARACTERS = 4096


def run_function(
    call: object, rank_count: int, options: list[str], executable: str | None, is_elastic: bool
) -> list[Any]:
    """Run `call`, a function with its arguments, and return the first `rank_count` results."""
    launcher = [find_horovodrun(), *options]
    addresses = _ask_addresses(launcher)
    # The function may refer to modules beside the caller's script. Another Python has its own.
    folders = sys.path if executable in (None, sys.executable) else []
    request = (list(map(str, folders)), pickling.dumps(call))
    server = CallServer(pickle.dumps(request, PICKLE_PROTOCOL), rank_count, addresses)
    with contextlib.closing(server):
        variables = {
            ADDRESSES_VARIABLE: addresses,
            PORT_VARIABLE: str(server.port),
            SECRET_VARIABLE: server.secret,
        }
        worker = [executable or sys.executable, "-m", "horovod.runner.worker"]
        status, last_errors = _run_launcher([*launcher, "--", *worker], variables)
    if status != 0:
        raise _failure(status, last_errors, server.outcomes, "--mpi" in options, is_elastic)
    results = {each.rank: each.pickled for each in server.outcomes if not each.traceback}
    # An elastic job ends well once any worker has, even if another is lost at that moment.
    if not (is_elastic and results):
        for rank in range(rank_count):
            if rank not in results:
                error = RankError(f"rank {rank} exited before the function returned")
                error.rank, error.exit_code = rank, 0
                raise error
    return [pickle.loads(results[rank]) if rank in results else None for rank in range(rank_count)]


def _ask_addresses(launcher: list[str]) -> str:
    """Only the launcher knows the hosts, which a file or a scheduler may name."""
    answer = subprocess.run(
        [*launcher, "--print-address"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if answer.returncode == 0:
        return answer.stdout.strip()
    lines = [line for line in answer.stderr.splitlines() if not line.endswith("--help")]
    raise (ValueError if answer.returncode == _BAD_USAGE else RuntimeError)("\n".join(lines))


def _run_launcher(command: list[str], variables: dict[str, str]) -> tuple[int, str]:
    # In its own session, it gets a Ctrl-C only once: from us.
    with subprocess.Popen(
        command,
        env={**os.environ, **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as launcher:
        try:
            last_errors = _relay_output(launcher)
        except BaseException:
            launcher.terminate()
            try:
                launcher.communicate()
            finally:
                launcher.kill()  # After a second Ctrl-C.
            raise
    return launcher.returncode, last_errors


def _relay_output(launcher: subprocess.Popen[bytes]) -> str:
    """Copy to `sys.stdout` and `sys.stderr`, which may be no files. Return how stderr ended."""
    last_errors = ""
    with selectors.DefaultSelector() as selector:
        for name in ("stdout", "stderr"):
            decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
            selector.register(getattr(launcher, name), selectors.EVENT_READ, (name, decoder))
        while selector.get_map():
            for key, _ in selector.select():
                name, decoder = key.data
                data = os.read(key.fd, 1 << 16)
                if not data:
                    selector.unregister(key.fileobj)
                text = decoder.decode(data, final=not data)
                _show(getattr(sys, name), text)
                if name == "stderr":
                    last_errors = (last_errors + text)[-_KEPT_CHARACTERS:]
    return last_errors


def _show(stream: Any, text: str) -> None:
    if stream is None or not text:
        return
    try:
        stream.write(text)
    except UnicodeEncodeError:
        stream.write(text.encode("ascii", "backslashreplace").decode())
    stream.flush()


def _failure(
    status: int, last_errors: str, outcomes: list[Outcome], used_mpi: bool, is_elastic: bool
) -> RankError:
    raised = {outcome.rank: outcome for outcome in outcomes if outcome.traceback}
    # The peers of a rank that was killed raise too, so the launcher's verdict comes first.
    last_lines = last_errors.splitlines()
    # In an elastic job one more line follows it, which says why the job could not go on.
    verdict = last_lines[-2 if is_elastic else -1 :]
    blamed = re.search(r"^horovodrun: rank (\d+) on .*", "\n".join(verdict), re.MULTILINE)
    if is_elastic and not (blamed and "exited with status 1" in blamed[0]):
        raised = {}  # The job has outlived those exceptions.
    rank = int(blamed[1]) if blamed else next(iter(raised), None)
    # Scripts that were written for Horovod search for these phrases.
    lines = [
        f"mpirun failed with exit code {status}"
        if used_mpi
        else "the job ended with a non-zero status"
    ]
    if rank is not None:
        lines.append(f"Process name: {rank}")
    lines.append(f"Exit code: {status}")
    outcome = None if rank is None else raised.get(rank)
    if outcome:
        lines.append(outcome.traceback.rstrip())
    if is_elastic or not outcome:
        lines += verdict if blamed else last_lines[-3:]
    error = RankError("\n".join(lines))
    error.rank, error.exit_code = rank, status
    if outcome:
        # Not every exception can be rebuilt here, and the message has its text anyway.
        with contextlib.suppress(Exception):
            error.__cause__ = pickle.loads(outcome.pickled)
    return error
