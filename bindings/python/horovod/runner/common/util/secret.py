"""Makes the `key` of Ray Train's `HorovodConfig`. A job's own secret comes from horovodrun."""

import os


def make_secret_key() -> bytes:
    """Return 256 random bits."""
    return os.urandom(32)
