"""A rank of `horovod.run`: fetches the function, calls it, and sends back the outcome."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import sys
import traceback

from horovod.common.exceptions import RemovedFromJob
from horovod.common.life_cycle import is_elastic, last_elastic_rank
from horovod.runner import pickling
from horovod.runner.channel import LOOPBACK, Address, Channel
from horovod.runner.util.threads import in_thread

_RANK_VARIABLES = ("HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


def main() -> int:
    """Return the process's exit status."""
    rank = int(next(os.environ[name] for name in _RANK_VARIABLES if name in os.environ))
    channel = _connect_to_driver()
    channel.send(None)
    folders, call = channel.receive()
    sys.path += [folder for folder in folders if folder not in sys.path]
    receipt = in_thread(_await_receipt, (channel,))
    pickled, trace = _call(call)
    if (final_rank := last_elastic_rank()) is not None:
        rank = final_rank
    channel.send((rank, pickled, trace))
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
    except OSError:  # The driver is gone, so nobody wants the result.
        os.kill(os.getpid(), signal.SIGKILL)


def _connect_to_driver() -> Channel:
    address = Address.take_from_environment()
    # The addresses are for hosts that may be discovered later. This rank is on the driver's
    # machine.
    if is_elastic() and os.environ.get("HOROVOD_GLOO_RENDEZVOUS_ADDR") == LOOPBACK:
        address = address._replace(hosts=LOOPBACK)
    try:
        return address.connect()
    except ConnectionError as error:
        raise SystemExit(error) from None


if __name__ == "__main__":
    sys.exit(main())
