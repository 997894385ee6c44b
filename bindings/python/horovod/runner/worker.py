"""A rank of `horovod.run`: fetches the function, calls it, and sends back what happened."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import sys
import threading
import traceback

from horovod.common.exceptions import RemovedFromJob
from horovod.common.life_cycle import is_elastic, last_elastic_rank
from horovod.runner import pickling
from horovod.runner.channel import PICKLE_PROTOCOL, Channel
from horovod.runner.ticket import Ticket

_RANK_VARIABLES = ("HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


def main() -> int:
    """Return the process's exit status."""
    rank = int(next(os.environ[name] for name in _RANK_VARIABLES if name in os.environ))
    channel = _reach_caller()
    channel.send(b"")
    folders, call = pickle.loads(channel.receive())
    sys.path += [folder for folder in folders if folder not in sys.path]
    receipt = threading.Thread(target=_await_receipt, args=(channel,), daemon=True)
    receipt.start()
    pickled, trace = _call(call)
    if (final_rank := last_elastic_rank()) is not None:
        rank = final_rank
    channel.send(pickle.dumps((rank, pickled, trace), PICKLE_PROTOCOL))
    receipt.join()
    return 1 if trace else 0


def _call(call: bytes) -> tuple[bytes, str]:
    try:
        function, args, kwargs = pickle.loads(call)
        result = function(*args, **kwargs)
        return pickling.dumps(result), ""
    except RemovedFromJob:
        raise
    except (Exception, SystemExit) as error:
        trace = traceback.format_exc()
        print(f"User function raise error: {error}\n{trace}", end="", file=sys.stderr)
        with contextlib.suppress(Exception):
            return pickling.dumps(error), trace
        return b"", trace


def _await_receipt(channel: Channel) -> None:
    try:
        channel.receive()
    except OSError:  # The caller is gone, so nobody wants the result.
        os.kill(os.getpid(), signal.SIGKILL)


def _reach_caller() -> Channel:
    ticket = Ticket.take_from_environment()
    # Its addresses are for hosts that may yet be discovered. The caller is where the launcher is.
    if is_elastic() and os.environ.get("HOROVOD_GLOO_RENDEZVOUS_ADDR") == "127.0.0.1":
        ticket = ticket.on_loopback()
    try:
        return ticket.dial()
    except ConnectionError as error:
        raise SystemExit(error) from None


if __name__ == "__main__":
    sys.exit(main())
