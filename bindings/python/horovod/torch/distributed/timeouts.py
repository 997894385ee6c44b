"""Waits for an operation within its group's timeout, and names the ranks that it lacks."""

from __future__ import annotations

import contextlib
import time
from array import array
from typing import NamedTuple, Sequence

import torch.distributed as dist

from horovod import _native
from horovod.common import layout
from horovod.common.exceptions import HorovodInternalError

_MAX_RANKS_SHOWN = 32
# How often to look again for missing ranks, while an overdue operation seems to have them all.
_RECHECK_SECONDS = 1.0
# An operation within the callback should time out first, since it can name the missing ranks.
_CALLBACK_MARGIN_SECONDS = 3.0


class Timeout(NamedTuple):
    """The time limit of one operation."""

    operation: str
    seconds: float
    # The ranks that a send or a recv waits for. For a collective, the library finds them.
    peers: Sequence[int] = ()
    has_tensors: bool = True
    is_on_gpu: bool = False

    def wait(self, handle: int, start: float) -> dist.DistBackendError | None:
        """Wait for the operation, and return an error if ranks are missing when its time is up.

        An operation cannot be withdrawn, and a late rank would still read and write its tensors.
        So a timeout fails the job, unless the operation has none.
        """
        seconds = start + self.seconds - time.monotonic()
        while not _native.wait_for(handle, seconds):
            # After a shutdown by another thread, the next wait returns at once.
            with contextlib.suppress(ValueError, HorovodInternalError):
                missing = self.peers or array(
                    "i", _native.find_missing_ranks(handle, layout.size())
                )
                # A slow transfer goes on, since the library notices a dead link. NCCL may hang.
                if (missing or self.is_on_gpu) and not _native.poll(handle):
                    cause = describe_timeout(self.operation, self.seconds, missing)
                    if self.has_tensors:
                        _native.abort(cause)
                    return dist.DistBackendError(f"This rank {cause}")
            seconds = _RECHECK_SECONDS
        return None

    def check_callback(self, seconds: float) -> dist.DistBackendError | None:
        """Fail the job if the operation is queued behind a callback that has run for too long."""
        if seconds < self.seconds + _CALLBACK_MARGIN_SECONDS:
            return None
        cause = (
            f"timed out in torch.distributed's {self.operation}: it is queued behind a future's "
            f"callback that has not returned within the timeout of {self.seconds:g} s"
        )
        _native.abort(cause)
        return dist.DistBackendError(f"This rank {cause}")


def describe_timeout(operation: str, seconds: float, missing: Sequence[int]) -> str:
    """Return words that continue "rank 0 ...". `missing` are ranks of the job."""
    what = f"timed out in torch.distributed's {operation}: its timeout of {seconds:g} s passed"
    if not missing:
        return f"{what}, although all ranks had started it"
    shown = ", ".join(map(str, missing[:_MAX_RANKS_SHOWN]))
    if len(missing) > _MAX_RANKS_SHOWN:
        shown += f" and {len(missing) - _MAX_RANKS_SHOWN} more"
    return f"{what} while it waited for rank{'s' * (len(missing) > 1)} {shown}"
