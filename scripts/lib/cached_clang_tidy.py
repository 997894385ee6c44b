"""Runs clang-tidy on each source file, unless it has passed before with the same inputs.

The inputs are clang-tidy's version and settings, the compile command, and the contents of the file
and of all that it includes. The checkout's path is left out, so every clone shares the cache.
"""

from __future__ import annotations

import argparse
import functools
import hashlib
import json
import os
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# From version 22 on, clang-tidy skips system headers and takes a third of the time.
CLANG_TIDY = ["clang-tidy-22", "--quiet", "--extra-arg=-Wno-unknown-warning-option"]
SCAN_DEPS = ["clang-scan-deps-22", "--format=experimental-full"]


def output_of(*command: str) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


@functools.lru_cache(maxsize=None)
def digest_of(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def read_inputs(database: Path) -> dict[Path, list[str]]:
    """Return, for each file that the build compiles, all that its result depends on."""
    inputs = defaultdict(list)
    for entry in json.loads(database.read_text()):
        inputs[Path(entry["file"])].append(entry["command"])
    scan = json.loads(output_of(*SCAN_DEPS, f"--compilation-database={database}"))
    for unit in scan["translation-units"]:
        for command in unit["commands"]:
            files = [f"{path} {digest_of(path)}" for path in command["file-deps"]]
            inputs[Path(command["input-file"])].extend(files)
    return inputs


def key_of(source: Path, inputs: list[str]) -> str:
    settings = [folder / ".clang-tidy" for folder in source.parents]
    lines = [*inputs, *(digest_of(str(path)) for path in settings if path.exists())]
    portable = sorted(line.replace(f"{Path.cwd()}/", "") for line in lines)
    return hashlib.sha256("\n".join(portable).encode()).hexdigest()


def check(source: Path, build: Path, receipt: Path) -> bool:
    command = [*CLANG_TIDY, "-p", str(build), str(source)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout or result.stderr, end="", flush=True)
        return False
    receipt.touch()
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="holds compile_commands.json")
    parser.add_argument("--cache", type=Path, required=True, help="where passes are recorded")
    parser.add_argument("sources", type=lambda path: Path(path).resolve(), nargs="+")
    args = parser.parse_args()

    inputs = read_inputs(args.build / "compile_commands.json")
    unbuilt = [str(source) for source in args.sources if source not in inputs]
    if unbuilt:
        sys.exit(f"No CMake target compiles {', '.join(unbuilt)}")

    args.cache.mkdir(parents=True, exist_ok=True)
    # Only the first line: the rest describes this machine's processor.
    tool = [output_of(CLANG_TIDY[0], "--version").splitlines()[0], *CLANG_TIDY]
    receipts = {
        source: args.cache / key_of(source, tool + inputs[source]) for source in args.sources
    }
    due = [source for source, receipt in receipts.items() if not receipt.exists()]
    print(f"{len(due)} to check, {len(receipts) - len(due)} unchanged", flush=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(lambda source: check(source, args.build, receipts[source]), due))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
