"""Compares a library and its header with the record of what programs were built against.

libabigail compares functions and types. It does not see the header's anonymous enums, so a program
prints those.
"""

from __future__ import annotations

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

TYPES = "libhvd.abi"
CONSTANTS = "constants.txt"
# These options omit everything that differs between two builds of the same interface.
ABIDW = [
    "abidw",
    "--exported-interfaces-only",
    "--no-architecture",
    "--no-comp-dir-path",
    "--no-corpus-path",
    "--no-elf-needed",
    "--no-show-locs",
    "--short-locs",
    "--type-id-style",
    "hash",
]


def output_of(*command: str | Path, stdin: str = "") -> str:
    run = subprocess.run(command, input=stdin, stdout=subprocess.PIPE, text=True, check=True)
    return run.stdout


def describe(library: Path, header: Path, folder: Path) -> None:
    """Write the two files of a record into `folder`."""
    types = output_of(*ABIDW, library)
    corpus = ElementTree.fromstring(types)
    described = {each.get("name") for each in corpus.iter("function-decl")}
    if unseen := sorted({each.attrib["name"] for each in corpus.iter("elf-symbol")} - described):
        sys.exit(f"{library} has no debug information for {', '.join(unseen)}")
    (folder / TYPES).write_text(types)

    names = re.findall(r"\b(HVD_[A-Z0-9_]+) =", header.read_text())
    prints = "".join(f'printf("{name} %lld\\n", (long long){name});' for name in names)
    source = f"#include <stdio.h>\nint main(void) {{ {prints} }}"
    output_of("cc", "-include", header, "-o", folder / "print", "-xc", "-", stdin=source)
    (folder / CONSTANTS).write_text(output_of(folder / "print"))


def without_growth(present: Path, recorded: Path) -> bytes:
    """Return `present`, less the fields that follow the recorded end of a struct that may grow."""
    sizes = {
        struct.get("name"): int(struct.attrib["size-in-bits"])
        for struct in ElementTree.parse(recorded).iter("class-decl")
        if struct.find("data-member[1]/var-decl[@name='struct_size']") is not None
    }
    corpus = ElementTree.parse(present).getroot()
    for struct in corpus.iter("class-decl"):
        size = sizes.get(struct.get("name"))
        if size is None or int(struct.get("size-in-bits", 0)) <= size:
            continue
        struct.set("size-in-bits", str(size))
        for field in struct.findall("data-member"):
            if int(field.attrib["layout-offset-in-bits"]) >= size:
                struct.remove(field)
    text: bytes = ElementTree.tostring(corpus)
    return text


def compare_types(old: Path, new: Path, *options: str) -> str:
    """Return abidiff's report, or nothing if it finds no difference to report."""
    # abidiff counts a renamed field as harmless, and so also two fields that swap places.
    command = ["abidiff", "--no-default-suppression", "--harmless", *options, str(old), str(new)]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    return run.stdout + run.stderr if run.returncode != 0 else ""


def lines_only_in(one: Path, other: Path) -> list[str]:
    return sorted(set(one.read_text().splitlines()) - set(other.read_text().splitlines()))


def find_breaks(record: Path, present: Path) -> str:
    trimmed = present / "trimmed.abi"
    trimmed.write_bytes(without_growth(present / TYPES, record / TYPES))
    lost = lines_only_in(record / CONSTANTS, present / CONSTANTS)
    report = compare_types(record / TYPES, trimmed, "--no-added-syms")
    return report + "".join(f"A constant is gone or has another value: {each}\n" for each in lost)


def find_additions(record: Path, present: Path) -> str:
    added = lines_only_in(present / CONSTANTS, record / CONSTANTS)
    report = compare_types(record / TYPES, present / TYPES)
    return report + "".join(f"A constant is new: {each}\n" for each in added)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for option in ("--library", "--header", "--record"):
        parser.add_argument(option, type=Path, required=True)
    parser.add_argument("--update", action="store_true", help="record additions")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        present = Path(folder)
        describe(args.library, args.header, present)
        is_first = args.update and not args.record.exists()
        if not is_first and (breaks := find_breaks(args.record, present)):
            sys.exit(f"{breaks}This breaks programs that were built against {args.header}.")
        if args.update:
            args.record.mkdir(exist_ok=True)
            for name in (TYPES, CONSTANTS):
                shutil.copyfile(present / name, args.record / name)
        elif additions := find_additions(args.record, present):
            sys.exit(f"{additions}This is compatible. Record it: scripts/abi-check --update")


if __name__ == "__main__":
    main()
