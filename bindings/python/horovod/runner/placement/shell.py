"""horovodrun's remote shell: `python -m horovod.runner.placement.shell USER@POST COMMAND...`."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import threading

from horovod.runner.channel import Channel
from horovod.runner.placement.messages import CHUNK_BYTES, Report, Role, encode
from horovod.runner.ticket import Ticket

_LOST = 255  # As for ssh.


def main() -> int:
    """Return the command's exit status."""
    name, command = sys.argv[1].rpartition("@")[2], sys.argv[2:]
    streams = {Report.STDOUT: sys.stdout.buffer, Report.STDERR: sys.stderr.buffer}
    try:
        channel = Ticket.take_from_environment().dial()
        channel.send(encode(Role.SHELL, name, command))
        threading.Thread(target=_send_input, args=(channel,), daemon=True).start()
        while True:
            kind, content = pickle.loads(channel.receive())
            if kind == Report.EXIT:
                return int(content)
            streams[kind].write(content)
            streams[kind].flush()
    except OSError as error:
        print(f"the process that stands for {name} is gone: {error}", file=sys.stderr)
        return _LOST


def _send_input(channel: Channel) -> None:
    with contextlib.suppress(OSError):
        while data := os.read(0, CHUNK_BYTES):
            channel.send(data)
        channel.send(b"")


if __name__ == "__main__":
    sys.exit(main())
