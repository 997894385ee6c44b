"""The driver's side of a job that runs a function: sends the call, and collects the results."""

from __future__ import annotations

import contextlib
import pickle
import re
from typing import Any, NamedTuple, Sequence

from horovod.runner import RankError, pickling
from horovod.runner.channel import PICKLE_PROTOCOL, Channel, Server
from horovod.runner.launcher import Launcher


class Outcome(NamedTuple):
    """How the function ended on one rank."""

    rank: int
    pickled: bytes  # The result or the exception. Empty if the exception cannot be pickled.
    traceback: str  # Empty if the function returned.


def run_function(
    launcher: Launcher,
    python: Sequence[str],
    call: object,
    rank_count: int,
    folders: Sequence[str] = (),
) -> dict[int, Any]:
    """Run a job, and return its results by rank.

    Args:
        launcher: Has the job's options.
        python: The command that starts a rank's interpreter.
        call: A function, its arguments and its keywords.
        rank_count: How many ranks there are; in an elastic job, at first.
        folders: For the end of the ranks' `sys.path`.
    """
    request = pickle.dumps((list(map(str, folders)), pickling.dumps(call)), PICKLE_PROTOCOL)
    outcomes: list[Outcome] = []  # In order of arrival.

    def serve_rank(channel: Channel, _greeting: None) -> None:
        channel.send_pickled(request)
        outcomes.append(Outcome(*channel.receive()))
        channel.send(None)  # The rank waits for this, so its outcome is here before it exits.

    with contextlib.closing(Server(serve_rank, launcher.ask_addresses())) as server:
        worker = [*python, "-m", "horovod.runner.worker"]
        status, last_errors = launcher.run(worker, server.address.variables())
    if status != 0:
        used_mpi = "--mpi" in launcher.options
        raise explain_failure(status, last_errors, outcomes, used_mpi, launcher.is_elastic)
    results = {each.rank: each.pickled for each in outcomes if not each.traceback}
    # An elastic job succeeds once any worker has finished, even if another is lost at that moment.
    if not (launcher.is_elastic and results):
        for rank in range(rank_count):
            if rank not in results:
                error = RankError(f"rank {rank} exited before the function returned")
                error.rank, error.exit_code = rank, 0
                raise error
    return {rank: pickle.loads(pickled) for rank, pickled in results.items()}


def explain_failure(
    status: int, last_errors: str, outcomes: list[Outcome], used_mpi: bool, is_elastic: bool
) -> RankError:
    """Return the error for a job whose launcher has ended with that status and error output."""
    raised = {outcome.rank: outcome for outcome in outcomes if outcome.traceback}
    # The peers of a killed rank raise too, so prefer the root cause that the launcher reports.
    last_lines = last_errors.splitlines()
    # In an elastic job one more line follows, which says why the job could not go on.
    verdict = last_lines[-2 if is_elastic else -1 :]
    blamed = re.search(r"^horovodrun: rank (\d+) on .*", "\n".join(verdict), re.MULTILINE)
    if is_elastic and not (blamed and "exited with status 1" in blamed[0]):
        raised = {}  # The job recovered from those exceptions.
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
