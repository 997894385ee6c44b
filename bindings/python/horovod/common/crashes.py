"""Tells exit handlers whether the program ended with an uncaught exception."""

import sys


def has_crashed() -> bool:
    """Return whether an uncaught exception has ended the program.

    Test runners and interactive shells set `sys.last_traceback` too, which does not count.
    """
    traceback = getattr(sys, "last_traceback", None)
    if traceback is None or hasattr(sys, "ps1"):
        return False
    return traceback.tb_frame.f_globals.get("__name__") in ("__main__", "runpy")
