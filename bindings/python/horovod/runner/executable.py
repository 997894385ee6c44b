"""Finds the horovodrun that was installed with this package."""

from __future__ import annotations

import contextlib
import os
import shutil
import sysconfig
from collections.abc import Iterator
from importlib import metadata

_NAME = "horovodrun"


def find_horovodrun() -> str:
    """Return its path. The PATH comes last, since it may lead to another installation."""
    for path in _candidates():
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return os.path.realpath(path)
    raise FileNotFoundError(f"{_NAME} is neither beside this Python nor on the PATH; reinstall it")


def _candidates() -> Iterator[str]:
    with contextlib.suppress(metadata.PackageNotFoundError):
        yield from (
            str(file.locate()) for file in metadata.files("roundel") or [] if file.name == _NAME
        )
    yield os.path.join(sysconfig.get_path("scripts"), _NAME)
    yield shutil.which(_NAME) or ""
