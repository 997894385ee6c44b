"""Prints measurements beside their targets."""

from __future__ import annotations

import math
import statistics
from typing import NamedTuple


class Row(NamedTuple):
    cells: tuple[str, ...]
    is_met: bool


def describe_times(seconds: list[float]) -> str:
    several = seconds * 2 if len(seconds) == 1 else seconds
    low, median, high = statistics.quantiles(several, n=4, method="inclusive")
    scale, unit = (1e6, "us") if median < 1e-3 else (1e3, "ms")
    if 0 < median < 1e-7:
        scale, unit = 1e9, "ns"
    digits = max(0, 2 - math.floor(math.log10(max(1, median * scale))))
    return (
        f"{median * scale:.{digits}f} {unit} ({low * scale:.{digits}f}-{high * scale:.{digits}f})"
    )


def verdict(row: Row) -> str:
    has_target = bool(row.cells[-1])
    return ("yes" if row.is_met else "NO") if has_target else ""


def print_table(headings: tuple[str, ...], rows: list[Row]) -> None:
    lines = [headings, *((*row.cells, verdict(row)) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths)).rstrip())
