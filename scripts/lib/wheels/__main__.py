"""`python -m wheels BUILT_WHEEL TOOLCHAIN MACHINE FOLDER`, which scripts/wheel runs."""

from __future__ import annotations

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from wheels import compat, licences, runtimes


def main(built: Path, toolchain: Path, machine: str, folder: Path) -> None:
    glibc = (toolchain / "glibc").read_text().strip()
    with tempfile.TemporaryDirectory() as scratch:
        _run_wheel("unpack", "--dest", scratch, built)
        (tree,) = Path(scratch).iterdir()
        (info,) = tree.glob("*.dist-info")
        runtimes.check(tree, glibc)
        licences.collect(toolchain / "licences", info / "licenses" / "bundled")
        _retag(info / "WHEEL", f"manylinux_{glibc.replace('.', '_')}_{machine}")
        stand_in = compat.write_tree(info / "METADATA", Path(scratch, "compat"))
        for source, target in ((tree, folder), (stand_in, folder / "compat")):
            target.mkdir(parents=True, exist_ok=True)
            _run_wheel("pack", "--dest-dir", target, source)


def _retag(description: Path, platform: str) -> None:
    description.write_text(re.sub(r"-linux_\w+", f"-{platform}", description.read_text()))


def _run_wheel(*words: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "wheel", *words], check=True, stdout=subprocess.DEVNULL)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], Path(sys.argv[4]))
