"""Lets what runs at exit know how the program has ended."""

import sys


def has_crashed() -> bool:
    """Return whether an exception has ended the program. Test runners record theirs there too."""
    traceback = getattr(sys, "last_traceback", None)
    if traceback is None or hasattr(sys, "ps1"):
        return False
    return traceback.tb_frame.f_globals.get("__name__") in ("__main__", "runpy")
