"""Parses and formats sizes and times."""

from __future__ import annotations

import re

_PREFIXES = ("", "K", "M", "G")


def read_bytes(text: str) -> int:
    """Read a size such as "4096", "64K" or "1 GiB". Every prefix is a power of 1024."""
    match = re.fullmatch(r"\s*([0-9]{1,18}) *(?:([KMG])I?)?B?\s*", text.upper())
    if match is None:
        raise ValueError(f"{text!r} is not a size such as 4096, 64K or 1GiB")
    return int(match[1]) << (10 * _PREFIXES.index(match[2] or ""))


def describe_bytes(count: int) -> str:
    """Return a size in the largest unit that gives a whole number."""
    power = max(each for each in range(len(_PREFIXES)) if count % 1024**each == 0)
    return f"{count // 1024**power} {_PREFIXES[power]}{'iB' if power else 'B'}"


def describe_seconds(seconds: float) -> str:
    """Return a time with three significant digits."""
    for scale, unit in ((1e6, "us"), (1e3, "ms")):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.2f} s"
