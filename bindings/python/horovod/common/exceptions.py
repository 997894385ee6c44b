"""The exceptions that training scripts catch."""


class HorovodInternalError(RuntimeError):
    """A collective operation failed.

    The message says why: the ranks disagreed on the operation, a rank left the job, or the job
    failed. `elastic.run` catches this error and rolls back to the last commit.

    Attributes:
        job_has_failed: Whether a rank or a link has been lost.
    """

    job_has_failed = False


class PermanentHorovodInternalError(HorovodInternalError):
    """An error in the program, such as mismatched tensors, which `elastic.run` does not retry."""


class StartupHorovodInternalError(HorovodInternalError, ValueError):
    """`init` failed because another rank died, left or never started."""


class RemovedFromJob(SystemExit):
    """Raised by `init` to end a worker that an elastic job no longer needs. Its status is 0."""

    def __init__(self, reason: str) -> None:
        super().__init__(0)
        self.reason = reason


class HostsUpdatedInterrupt(RuntimeError):  # noqa: N818
    """The hosts of an elastic job have changed. `elastic.run` catches this and resets the job.

    Attributes:
        skip_sync: True if no worker was added, so that the state need not be synchronized.
    """

    def __init__(self, skip_sync: bool) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


class HorovodVersionMismatchError(ImportError):
    """Never raised, since Roundel is not built for one framework version. Scripts may catch it."""

    def __init__(self, name: str, version: str, installed_version: str) -> None:
        super().__init__(f"{name} {version} is in use, but {installed_version} was built against")
        self.name = name
        self.version = version
        self.installed_version = installed_version
