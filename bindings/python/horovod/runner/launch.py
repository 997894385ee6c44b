"""`python -m horovod.runner.launch`, which is another name for horovodrun."""

from __future__ import annotations

import os
import signal
import sys
from typing import NoReturn

from horovod.runner.executable import find_horovodrun


def run_commandline() -> NoReturn:
    """Replace this process by horovodrun, with the arguments in `sys.argv`."""
    horovodrun = find_horovodrun()
    sys.stdout.flush()
    sys.stderr.flush()
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(horovodrun, [horovodrun, *sys.argv[1:]])


if __name__ == "__main__":
    run_commandline()
