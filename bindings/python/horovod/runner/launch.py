"""Finds horovodrun. `python -m horovod.runner.launch` is another name for that program."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import sysconfig
from typing import Iterator, NoReturn

from horovod import _native

_NAME = "horovodrun"


def run_commandline() -> NoReturn:
    """Replace this process by horovodrun, with the arguments in `sys.argv`."""
    horovodrun = find_horovodrun()
    sys.stdout.flush()
    sys.stderr.flush()
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(horovodrun, [horovodrun, *sys.argv[1:]])


def find_horovodrun() -> str:
    """Return the path of the horovodrun that was installed with this package."""
    for path in _candidates():
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return os.path.realpath(path)
    raise FileNotFoundError(f"{_NAME} is neither beside this Python nor on the PATH; reinstall it")


def _candidates() -> Iterator[str]:
    paths = sysconfig.get_paths()
    beside_python = os.path.join(paths["scripts"], _NAME)
    if _native.__file__.startswith(os.path.join(paths["platlib"], "")):
        yield beside_python
    # Every rank of `horovod.run` gets here, so the usual case above avoids these slow imports.
    import shutil
    from importlib import metadata

    with contextlib.suppress(metadata.PackageNotFoundError):
        yield from (
            str(file.locate()) for file in metadata.files("roundel") or [] if file.name == _NAME
        )
    yield beside_python
    yield shutil.which(_NAME) or ""  # Last, since the PATH may lead to another installation.


if __name__ == "__main__":
    run_commandline()
