"""The deadline that Ray Train's `HorovodConfig` returns as its `start_timeout`."""

import time


class Timeout:
    """A deadline that is `timeout` seconds from now.

    Args:
        timeout: The number of seconds.
        message: The text of the error. `{activity}` in it stands for what was awaited.
    """

    def __init__(self, timeout: float, message: str) -> None:
        self._deadline, self._message = time.monotonic() + timeout, message

    def remaining(self) -> float:
        """Return the seconds until the deadline, or 0 after it."""
        return max(0.0, self._deadline - time.monotonic())

    def timed_out(self) -> bool:
        """Return whether the deadline has passed."""
        return self.remaining() == 0

    def check_time_out_for(self, activity: str) -> None:
        """Raise TimeoutError if the deadline has passed."""
        if self.timed_out():
            raise TimeoutError(self._message.replace("{activity}", activity))
