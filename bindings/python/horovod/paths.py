"""Paths of the package's C, C++ and Julia files. See `python -m horovod.paths --help`."""

from __future__ import annotations

import argparse
import os
import shlex
import sys
from pathlib import Path

from horovod import _native

# Use the extension's folder, since an editable install leaves this module in the checkout.
library_dir = Path(_native.__file__).parent
library = library_dir / "libhvd.so.1"
include_dir = library_dir / "include"
cmake_dir = library_dir / "cmake" / "hvd"
pkgconfig_dir = library_dir / "pkgconfig"
julia_dir = library_dir / "julia" / "Horovod"

_ANSWERS: dict[str, tuple[str | Path, str]] = {
    "--include-dir": (include_dir, "the folder of hvd.h and hvd.hpp"),
    "--library": (library, "the library"),
    "--library-dir": (library_dir, "its folder"),
    "--cmake-dir": (cmake_dir, "the folder to give CMake as hvd_DIR"),
    "--pkgconfig-dir": (pkgconfig_dir, "the folder to add to PKG_CONFIG_PATH"),
    "--julia-dir": (julia_dir, "the Julia package"),
    "--cflags": (shlex.join([f"-I{include_dir}"]), "the compiler's options"),
    "--libs": (shlex.join([str(library), f"-Wl,-rpath,{library_dir}"]), "the linker's options"),
}


def _main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m horovod.paths",
        description="Print a line for each option. Without any, list them all.",
    )
    for option, (answer, meaning) in _ANSWERS.items():
        parser.add_argument(option, dest="lines", action="append_const", const=answer, help=meaning)
    listing = [f"{option:<17}{answer}" for option, (answer, _) in _ANSWERS.items()]
    for line in parser.parse_args().lines or listing:
        sys.stdout.buffer.write(os.fsencode(line) + b"\n")


if __name__ == "__main__":
    _main()
