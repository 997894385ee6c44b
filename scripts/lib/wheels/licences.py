"""Copies the licences of a wheel's third-party code from Debian's packages."""

from __future__ import annotations

import re
import shutil
import subprocess
from pathlib import Path
from typing import Iterable

_COMPILED_IN = ["libasio-dev", "libcli11-dev", "libdlpack-dev", "libpmix-dev", "nlohmann-json3-dev"]
_COMMON = Path("/usr/share/common-licenses")
_PREFACE = """\
Roundel's wheel holds code of these Debian packages. Each one's terms are in its file here, and the
texts that those refer to are in common-licenses/. `apt-get source NAME=VERSION` fetches a source.

The shared libraries are Debian's binaries, with new names for the files and their symbols. To use
another build of one, install it and run scripts/wheel of Roundel's source.

"""


def collect(libraries: Iterable[Path], folder: Path) -> None:
    """Fill the folder, for the system's files that were bundled and the headers compiled in."""
    packages = sorted({*map(_package_of, libraries), *_COMPILED_IN})
    (folder / _COMMON.name).mkdir(parents=True)
    for package in packages:
        terms = Path("/usr/share/doc", package, "copyright").read_bytes()
        (folder / f"{package}.txt").write_bytes(terms)
        for common in _COMMON.iterdir():
            if re.search(re.escape(bytes(common)) + rb"(?![\w-]|\.\d)", terms):
                shutil.copyfile(common, folder / _COMMON.name / common.name)
    row = "${Package}: source ${source:Package}=${source:Version}\n"
    (folder / "README.txt").write_text(_PREFACE + _ask("--show", "--showformat", row, *packages))


def _package_of(library: Path) -> str:
    # Search by the end of the path, since a package may list /usr/lib as /lib.
    return _ask("--search", f"*/{library.parent.name}/{library.name}").partition(":")[0]


def _ask(*words: str) -> str:
    return subprocess.check_output(["dpkg-query", *words], text=True)
