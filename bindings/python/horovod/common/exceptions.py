"""The exceptions that training scripts catch."""


class HorovodInternalError(RuntimeError):
    """A collective operation failed.

    The message says why: the ranks disagreed on it, a rank left the job, or the job failed.
    `elastic.run` goes back to the last commit when it meets one.

    Attributes:
        job_has_failed: Whether a rank or a link has been lost.
    """

    job_has_failed = False


class PermanentHorovodInternalError(HorovodInternalError):
    """The program is at fault, as when its ranks disagree, so `elastic.run` does not try again."""


class StartupHorovodInternalError(HorovodInternalError, ValueError):
    """`init` failed because a rank died, left or never came."""


class RemovedFromJob(SystemExit):
    """`init` ends a worker with this, and status 0, when an elastic job has no place for it."""

    def __init__(self, reason: str) -> None:
        super().__init__(0)
        self.reason = reason


class HostsUpdatedInterrupt(RuntimeError):  # noqa: N818
    """The hosts of an elastic job have changed. `skip_sync` says that none was added."""

    def __init__(self, skip_sync: bool) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


class HorovodVersionMismatchError(ImportError):
    """Horovod raised this for a framework that it was not built for. Here nothing does."""

    def __init__(self, name: str, version: str, installed_version: str) -> None:
        super().__init__(f"{name} {version} is in use, but {installed_version} was built against")
        self.name = name
        self.version = version
        self.installed_version = installed_version
