"""Reads and patches programs and shared libraries."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from pathlib import Path

_PATCHELF = Path(sys.executable).with_name("patchelf")  # Debian's is too old to rename symbols.


def files_under(folder: Path) -> list[Path]:
    """Return the ELF files in that folder, at any depth."""
    files = sorted(each for each in folder.rglob("*") if each.is_file())
    return [each for each in files if each.read_bytes().startswith(b"\x7fELF")]


def libraries_of(file: Path) -> dict[str, Path]:
    """Return all libraries that the loader loads for the file, by their requested names."""
    listing = _output_of("ldd", file)
    if missing := re.findall(r"(\S+) => not found", listing):
        raise SystemExit(f"{file.name} needs {', '.join(missing)}, which this system lacks")
    return {name: Path(path) for name, path in re.findall(r"(\S+) => (/.*) \(0x", listing)}


def exports_of(file: Path) -> set[str]:
    """Return the function and data symbols that the file exports."""
    options = ["--dynamic", "--defined-only", "--portability", "--without-symbol-versions"]
    rows = map(str.split, _output_of("nm", *options, file).splitlines())
    return {name for name, kind, *_ in rows if kind != "A"}  # Kind "A" names a symbol version.


def patch(file: Path, *options: str | Path) -> None:
    """Run patchelf on the file."""
    _output_of(_PATCHELF, *options, file)


def _output_of(*command: str | Path) -> str:
    environment = {"PATH": os.environ["PATH"]}  # No locale, and only the system's libraries.
    return subprocess.check_output(command, text=True, env=environment)
