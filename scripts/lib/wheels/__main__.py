"""`python -m wheels BUILT_WHEEL FOLDER`, which scripts/wheel runs."""

from __future__ import annotations

import platform
import subprocess
import sys
import tempfile
from pathlib import Path

from wheels import bundling, compat, elf, licences, runtimes


def main(built: Path, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        _run_wheel("unpack", "--dest", scratch, built)
        (tree,) = Path(scratch).iterdir()
        (info,) = tree.glob("*.dist-info")
        originals = bundling.bundle(tree)
        licences.collect(originals, info / "licenses" / "bundled")
        for file in elf.files_under(tree):
            runtimes.fit_to_oldest(file)
        _retag(info / "WHEEL")
        stand_in = compat.write_tree(info / "METADATA", Path(scratch, "compat"))
        for source, target in ((tree, folder), (stand_in, folder / "compat")):
            target.mkdir(parents=True, exist_ok=True)
            _run_wheel("pack", "--dest-dir", target, source)


def _retag(description: Path) -> None:
    machine = platform.machine()
    tag = "manylinux_{}_{}_{}".format(*runtimes.NEWEST["GLIBC"], machine)
    description.write_text(description.read_text().replace(f"-linux_{machine}", f"-{tag}"))


def _run_wheel(*words: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "wheel", *words], check=True, stdout=subprocess.DEVNULL)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
