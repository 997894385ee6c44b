"""The wheel named `horovod`: no files, only a dependency on ours."""

from __future__ import annotations

import email
from pathlib import Path

_HOROVOD_VERSION = "0.28.1"
_WHEEL = "Wheel-Version: 1.0\nGenerator: roundel\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def write_tree(our_metadata: Path, tree: Path) -> Path:
    """Write the unpacked wheel, and return `tree`."""
    ours = email.message_from_bytes(our_metadata.read_bytes())
    pin = f"=={ours['Version']}"
    # As `horovod.__version__`. It satisfies ==0.28.1, and sorts after the original.
    version = f"{_HOROVOD_VERSION}+roundel.{ours['Version']}"
    lines = [
        "Metadata-Version: 2.1",
        "Name: horovod",
        f"Version: {version}",
        "Summary: Installs Roundel where horovod is required. Not from the Horovod project",
        f"Requires-Python: {ours['Requires-Python']}",
        f"Requires-Dist: roundel{pin}",
    ]
    for extra in ours.get_all("Provides-Extra", []):
        lines.append(f"Provides-Extra: {extra}")
        lines.append(f'Requires-Dist: roundel[{extra}]{pin}; extra == "{extra}"')
    info = tree / f"horovod-{version}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("\n".join(lines) + "\n")
    (info / "WHEEL").write_text(_WHEEL)
    return tree
