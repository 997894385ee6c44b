"""The exceptions that training scripts catch."""


class HorovodInternalError(RuntimeError):
    """A collective operation failed.

    The message says why: the ranks disagreed on it, a rank left the job, or the job failed.
    """
