"""Checks that a wheel's binaries need no more of a host than the wheel's tag promises."""

from __future__ import annotations

import os
import re
import subprocess
from pathlib import Path
from typing import Iterator

_ALLOWED_LIBRARY = re.compile(r"(ld-linux.*|lib(c|dl|m|pthread|rt|gcc_s|hvd))\.so\.\d")
_NEWEST_LIBGCC = "7.0.0"  # That of RHEL 8.


def check(tree: Path, glibc: str) -> None:
    """Exit if a binary in the unpacked wheel needs a newer glibc, or another library or folder."""
    files = sorted(each for each in tree.rglob("*") if each.is_file())
    faults = [
        f"  {file.name} needs {need}"
        for file in files
        if file.read_bytes().startswith(b"\x7fELF")
        for need in _excess_needs(file, {"GLIBC": glibc, "GCC": _NEWEST_LIBGCC})
    ]
    if faults:
        raise SystemExit("\n".join([f"The wheel would not run with glibc {glibc} alone:", *faults]))


def _excess_needs(file: Path, newest: dict[str, str]) -> Iterator[str]:
    command = ["readelf", "--wide", "--dynamic", "--version-info", str(file)]
    listing = subprocess.check_output(command, text=True, env={**os.environ, "LC_ALL": "C"})
    for library in re.findall(r"Shared library: \[(.*)\]", listing):
        if not _ALLOWED_LIBRARY.fullmatch(library):
            yield library
    for path in re.findall(r"Library r\w*path: \[(.*)\]", listing):
        if path != "$ORIGIN":  # Whoever owns such a folder on a host could put libraries there.
            yield f"the run path {path}"
    for family, version in re.findall(r"Name: (GLIBC|GCC)_(\S+)", listing):
        if not _is_at_most(version, newest[family]):
            yield f"{family}_{version}"


def _is_at_most(version: str, limit: str) -> bool:
    if not version[0].isdigit():  # As in GLIBC_PRIVATE and GLIBC_ABI_DT_RELR.
        return False
    return list(map(int, version.split("."))) <= list(map(int, limit.split(".")))
