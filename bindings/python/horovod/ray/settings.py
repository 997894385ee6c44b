"""What `create_settings` returns."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass, field
from typing import Any, Iterable

from horovod.ray.arguments import check_amount


@dataclass
class Settings:
    """They may be changed until the executor starts.

    Attributes:
        timeout_s: How long the nodes may take to reach the job's horovodrun.
        ssh_identity_file: Where `ssh_str` is written. The job itself needs no SSH.
        ssh_str: A private key.
        placement_group_timeout_s: How long Ray may take to find room for the workers.
        nics: The only network interfaces to use between nodes.
        discovery: Lists an elastic job's hosts, if the executor has `override_discovery=False`.
    """

    timeout_s: float = 30
    ssh_identity_file: str | None = None
    ssh_str: str | None = field(default=None, repr=False)
    placement_group_timeout_s: float = 100
    nics: Iterable[str] | None = None
    discovery: Any = None

    def __post_init__(self) -> None:
        check_settings(self)
        if self.ssh_str:
            self._write_key(self.ssh_str)

    def _write_key(self, key: str) -> None:
        if not self.ssh_identity_file:
            raise ValueError("ssh_str needs an ssh_identity_file to be written to")
        with contextlib.suppress(FileExistsError):
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with open(os.open(self.ssh_identity_file, flags, 0o600), "w") as file:
                file.write(key)


@dataclass
class ElasticSettings(Settings):
    """For `ElasticRayExecutor`. They mean what horovodrun's options of these names do."""

    min_num_proc: int = 1
    max_num_proc: int | None = None
    reset_limit: int | None = None
    elastic_timeout: float = 600
    cooldown_range: tuple[int, int] | None = None


def check_settings(settings: object, kind: type[Settings] = Settings) -> None:
    """Raise an error that names what is wrong with them."""
    if not isinstance(settings, kind):
        raise TypeError(f"settings must come from the executor's create_settings, not {settings!r}")
    check_amount("timeout_s", settings.timeout_s)
    check_amount("placement_group_timeout_s", settings.placement_group_timeout_s)
