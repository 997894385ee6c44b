"""Warns if the original Horovod is installed too, since its files have the same names as ours."""

from __future__ import annotations

import os
import re
import sys
import warnings

# Roundel also has a wheel named "horovod". Its version ends in +roundel.*.
_RECORD = re.compile(r"horovod-(\d[^-]*?)(-py.*)?\.(dist-info|egg-info|egg)", re.IGNORECASE)


def warn_if_installed() -> None:
    """Warn if `sys.path` has the package metadata of the original Horovod."""
    # importlib.metadata would take longer to import than all of this package.
    for folder in sys.path:
        try:
            names = os.listdir(folder or ".")
        except OSError:
            continue
        for record in filter(None, map(_RECORD.fullmatch, names)):
            if "roundel" not in record[1]:
                warnings.warn(
                    f"The original Horovod {record[1]} is installed in {folder or '.'}, beside "
                    "Roundel. Both provide the package `horovod` and the command `horovodrun`, so "
                    "a job may get a mixture. Run `pip uninstall horovod roundel`, and install "
                    "Roundel again",
                    RuntimeWarning,
                    stacklevel=3,
                )
                return
