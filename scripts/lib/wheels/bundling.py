"""Bundles the libraries that a wheel's binaries need, so that they cannot clash with other copies.

Each gets a file name and symbols of its own. A process may hold another copy, such as PyTorch's
Gloo or the hwloc of a site's PMIx, and either may be loaded globally.

auditwheel renames only files, and would replace horovodrun with a Python script.
"""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from pathlib import Path

from wheels import elf

# The frameworks use these too, so they must be the system's.
_RUNTIME = re.compile(r"(ld-linux.*|lib(c|m|gcc_s|stdc\+\+))\.so")
_PREFIX = "roundel_"


def bundle(tree: Path) -> set[Path]:
    """Complete the unpacked wheel, and return the system's files that were copied into it."""
    (data,) = tree.glob("*.data")
    # No relative path leads from bin/ to the packages in every kind of installation, so the
    # launcher has copies of its own.
    for_launcher = _bundle(data / "scripts", data / "data/libexec/roundel", "../libexec/roundel")
    return for_launcher | _bundle(tree / "horovod", tree / "roundel.libs", "../roundel.libs")


def _bundle(folder: Path, target: Path, way_to_target: str) -> set[Path]:
    binaries = elf.files_under(folder)
    needed = {name: path for each in binaries for name, path in elf.libraries_of(each).items()}
    runtime = {path for name, path in needed.items() if _RUNTIME.match(name)}
    foreign = {
        name: path
        for name, path in needed.items()
        if path not in runtime and folder not in path.parents
    }
    symbols = _exports(set(foreign.values())) - _exports(runtime)
    replacements = [word for name in foreign for word in ("--replace-needed", name, _ours(name))]

    target.mkdir(parents=True)
    copies = [shutil.copyfile(path, target / _ours(name)) for name, path in foreign.items()]
    with tempfile.NamedTemporaryFile("w") as renames:
        renames.writelines(f"{name} {_PREFIX}{name}\n" for name in sorted(symbols))
        renames.flush()
        for file in binaries + copies:
            elf.patch(file, "--rename-dynamic-symbols", renames.name)
            elf.patch(file, *replacements)
    for file in copies:
        elf.patch(file, "--set-soname", file.name)
        elf.patch(file, "--set-rpath", "$ORIGIN")
    for file in binaries:
        beside = ["$ORIGIN"] if ".so" in file.suffixes else []
        elf.patch(file, "--set-rpath", os.pathsep.join([*beside, f"$ORIGIN/{way_to_target}"]))
    return set(foreign.values())


def _exports(files: set[Path]) -> set[str]:
    return {name for file in files for name in elf.exports_of(file)}


def _ours(library: str) -> str:
    return library.replace(".so", "-roundel.so", 1)
