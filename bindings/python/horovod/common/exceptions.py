"""The exceptions that training scripts catch."""


class HorovodInternalError(RuntimeError):
    """A collective operation failed.

    The message says why: the ranks disagreed on it, a rank left the job, or the job failed.
    """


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
