"""Carries a worker's reports to the `callbacks` of an elastic run."""

from __future__ import annotations

from typing import Any

_queue: Any = None


def configure(queue: Any) -> None:
    """Have `log` call `queue.put` in this process."""
    global _queue  # noqa: PLW0603
    _queue = queue


def log(info_dict: dict[str, Any]) -> None:
    """From a worker, pass `info_dict` to each of the run's `callbacks`, in the driver.

    Without callbacks it does nothing.
    """
    if _queue is not None:
        _queue.put(info_dict)
