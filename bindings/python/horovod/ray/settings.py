"""The executors' settings, and the checks of their arguments.

Arguments are checked in the driver, so that a mistake raises where it was made and not in an actor.
"""

from __future__ import annotations

import contextlib
import math
import numbers
import os
from dataclasses import dataclass, field
from typing import Any, Iterable, Mapping, NamedTuple

from horovod.runner.launcher import format_cooldown, format_options

_PARTS = 10_000  # Ray counts resources in units of 1/10,000. In floats, 1 // 0.1 would be 9.


@dataclass
class Settings:
    """The settings of an executor. They may be changed until it starts.

    Attributes:
        timeout_s: How many seconds the nodes may take to reach the job's horovodrun.
        ssh_identity_file: The file that `ssh_str` is written to, unless it exists. The job itself
            needs no SSH.
        ssh_str: A private key.
        placement_group_timeout_s: How many seconds Ray may take to find room for the workers.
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
    """The settings of an `ElasticRayExecutor`. See its `create_settings`."""

    min_num_proc: int = 1
    max_num_proc: int | None = None
    reset_limit: int | None = None
    elastic_timeout: float = 600
    cooldown_range: tuple[int, int] | None = None


def check_settings(settings: object, kind: type[Settings] = Settings) -> None:
    """Raise an error if the settings have the wrong type or an invalid timeout."""
    if not isinstance(settings, kind):
        raise TypeError(f"settings must come from the executor's create_settings, not {settings!r}")
    check_amount("timeout_s", settings.timeout_s)
    check_amount("placement_group_timeout_s", settings.placement_group_timeout_s)


class WorkerResources(NamedTuple):
    """The logical resources that Ray reserves for one worker."""

    cpus: float
    gpus: int

    @classmethod
    def read(cls, cpus: Any, use_gpu: bool, gpus: Any, unit: str) -> WorkerResources:
        """Check the arguments `cpus_per_<unit>`, `use_gpu` and `gpus_per_<unit>`."""
        if gpus and not use_gpu:
            raise ValueError(f"gpus_per_{unit} needs use_gpu=True")
        if isinstance(gpus, float) and gpus.is_integer():  # Ray reports its own counts as floats.
            gpus = int(gpus)
        count = check_count(f"gpus_per_{unit}", 1 if gpus is None else gpus) if use_gpu else 0
        return cls(0 if count and cpus == 0 else check_amount(f"cpus_per_{unit}", cpus), count)

    def bundle(self, workers: int = 1) -> dict[str, float]:
        """Return a placement group bundle for this many workers."""
        amounts = {"CPU": self.cpus, "GPU": self.gpus}
        return {name: amount * workers for name, amount in amounts.items() if amount}

    def slots_in(self, resources: Mapping[str, float]) -> int:
        """Return how many workers fit on a node with these resources."""
        return min(
            round(resources.get(name, 0) * _PARTS) // max(1, round(amount * _PARTS))
            for name, amount in self.bundle().items()
        )


class ElasticOptions(NamedTuple):
    """An elastic job's limits. `options` has them all as horovodrun's arguments."""

    per_worker: WorkerResources
    least: int
    slot_seconds: float
    options: list[str]

    @classmethod
    def read(
        cls,
        per_worker: WorkerResources,
        bounds: dict[str, Any],
        elastic_timeout: Any,
        reset_limit: Any,
        cooldown_range: Any,
    ) -> ElasticOptions:
        """Check an executor's arguments. `bounds` has the minimum and maximum, by their names."""
        (least_name, least), (most_name, most) = bounds.items()
        least = check_count(least_name, least)
        seconds = check_amount("elastic_timeout", elastic_timeout)
        if reset_limit is not None:
            check_count("reset_limit", reset_limit, least=0)
        values = {
            "--num-proc": least,
            "--min-np": least,
            "--max-np": None if most is None else check_count(most_name, most, least),
            "--elastic-timeout": math.ceil(seconds),
            "--reset-limit": reset_limit,
        }
        options = [*format_options(values), *format_cooldown(cooldown_range)]
        return cls(per_worker, least, seconds, options)


def check_count(name: str, value: Any, least: int = 1) -> int:
    """Return `value` as an int, or raise ValueError unless it is a whole number >= `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def check_amount(name: str, value: Any) -> float:
    """Return `value` as a float, or raise ValueError unless it is finite and above 0."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a number above 0, not {value!r}")
    return float(value)


def check_callable(name: str, value: object) -> None:
    """Raise TypeError unless `value` is callable."""
    if not callable(value):
        raise TypeError(f"{name} must be callable, not {value!r}")


def check_variables(name: str, values: Any) -> dict[str, str]:
    """Return `values` as environment variables, with numbers and paths converted to strings."""
    if not isinstance(values or {}, Mapping):
        raise ValueError(f"{name} must be a dict of names and values, not {values!r}")
    variables = {key: str(value) for key, value in (values or {}).items()}
    for key, text in variables.items():
        if not isinstance(key, str) or not key or "=" in key or "\0" in key + text:
            raise ValueError(f"{name} has an entry that no environment can hold: {key!r}")
    return variables
