"""Copies the licences of the third-party code that is linked into the wheel."""

from __future__ import annotations

import re
import shutil
from pathlib import Path

_COMMON = Path("/usr/share/common-licenses")
_PREFACE = """\
Roundel's wheel holds code of these Debian packages, and of GCC's libstdc++, which is under the GPL,
version 3, with the GCC Runtime Library Exception. Each package's terms are in its file here, and
the texts that those refer to are in common-licenses/. On Debian 13, `apt-get source NAME=VERSION`
fetches a source.

"""


def collect(gathered: Path, folder: Path) -> None:
    """Fill the folder from the one in which toolchain.sh has gathered Debian's copyright files."""
    (folder / _COMMON.name).mkdir(parents=True)
    for file in gathered.glob("*.txt"):
        shutil.copyfile(file, folder / file.name)
        terms = file.read_bytes()
        for common in _COMMON.iterdir():
            if re.search(re.escape(bytes(common)) + rb"(?![\w-]|\.\d)", terms):
                shutil.copyfile(common, folder / _COMMON.name / common.name)
    (folder / "README.txt").write_text(_PREFACE + (gathered / "versions").read_text())
