"""A rank of `horovod.run`: fetches the function, calls it, and sends back what happened."""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import signal
import socket
import sys
import threading
import traceback

from horovod.common.exceptions import RemovedFromJob
from horovod.common.life_cycle import is_elastic, last_elastic_rank
from horovod.runner import pickling
from horovod.runner.channel import (
    ADDRESSES_VARIABLE,
    PICKLE_PROTOCOL,
    PORT_VARIABLE,
    SECRET_VARIABLE,
    Channel,
)

_RANK_VARIABLES = ("HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_CONNECT_SECONDS = 30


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
    """Try all addresses at once, since a wrong one may swallow packets."""
    secret = os.environ.pop(SECRET_VARIABLE)
    port = int(os.environ.pop(PORT_VARIABLE))
    addresses = os.environ.pop(ADDRESSES_VARIABLE).split(",")
    # Those are for hosts that may yet be discovered. The caller is where the launcher is.
    if is_elastic() and os.environ.get("HOROVOD_GLOO_RENDEZVOUS_ADDR") == "127.0.0.1":
        addresses = ["127.0.0.1"]
    attempts: queue.SimpleQueue[Channel | str] = queue.SimpleQueue()
    is_first = threading.Lock()

    def attempt(address: str) -> None:
        try:
            with contextlib.ExitStack() as unless_chosen:
                connection = socket.create_connection((address, port), _CONNECT_SECONDS)
                unless_chosen.enter_context(connection)
                channel = Channel(connection, secret, is_caller=False)
                if is_first.acquire(blocking=False):
                    unless_chosen.pop_all()
                    attempts.put(channel)
        except OSError as error:
            attempts.put(f"{address}: {error}")

    for address in addresses:
        threading.Thread(target=attempt, args=(address,), daemon=True).start()
    failures = []
    for _ in addresses:
        result = attempts.get()
        if isinstance(result, Channel):
            return result
        failures.append(result)
    raise SystemExit(
        f"cannot reach the caller of horovod.run on port {port}: {'; '.join(failures)}"
    )


if __name__ == "__main__":
    sys.exit(main())
