"""The lines by which a rank tells the runner how each part went."""

import os
import re

PASSED, FAILED, LEFT_OUT, NOTE, MISSED = "passed", "FAILED", "left out", "note", "goal MISSED"
# The launcher's tag says which worker wrote the line.
PATTERN = re.compile(
    r"\[(?P<worker>\d+)\]<stderr>:.*gpu-check: "
    r"(?P<function>[\w.]+): (?P<kind>[\w ]+): (?P<text>.*)"
)

current_function = None


class LeftOutError(Exception):
    """Every rank raises this from a part that cannot run here. The message says why."""


def write(kind, text=""):
    # One call writes the whole line, so that NCCL's threads cannot break it.
    os.write(2, f"gpu-check: {current_function}: {kind}: {' '.join(text.split())}\n".encode())
