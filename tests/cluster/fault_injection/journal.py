"""A log of what workers have done. All hosts share the file, so a cut link hides nothing."""

from __future__ import annotations

import json
import os
import time
from typing import Any

JOURNAL = "journal"
FINISH = "finish"  # The workers go on until there is a file of this name.


def note(kind: str, **facts: Any) -> None:
    """The hosts share a clock. `tag` is the rank that this process was started as."""
    entry = {
        "kind": kind,
        "time": time.monotonic(),
        "host": os.uname().nodename,
        "pid": os.getpid(),
        "tag": int(os.environ.get("HOROVOD_RANK") or os.environ["RANK"]),
        "local_rank": int(os.environ.get("HOROVOD_LOCAL_RANK") or os.environ["LOCAL_RANK"]),
        **facts,
    }
    descriptor = os.open(JOURNAL, os.O_WRONLY | os.O_APPEND)
    os.write(descriptor, json.dumps(entry).encode() + b"\n")
    os.close(descriptor)
