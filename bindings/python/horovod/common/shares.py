"""Divides items among ranks as reducescatter does."""

from __future__ import annotations


def share_of(count: int, position: int, size: int) -> range:
    """Return one of `size` consecutive and nearly equal parts. The longer ones come first."""
    each, extra = divmod(count, size)
    start = position * each + min(position, extra)
    return range(start, start + each + (position < extra))
