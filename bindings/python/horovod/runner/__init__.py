"""Runs a Python function as a job. Every rank imports this module, so it loads almost nothing."""

from __future__ import annotations

import warnings

TYPE_CHECKING = False  # Importing typing would take longer than all of horovod.
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping
    from os import PathLike
    from typing import Any, TypeVar

    Result = TypeVar("Result")

__all__ = ["RankError", "run"]


class RankError(RuntimeError):
    """A job of `run` failed. If the function raised an exception, that is the `__cause__`.

    Attributes:
        exit_code: The launcher's exit status.
        rank: The rank that failed first, or None if none is to blame.
    """

    exit_code: int = 1
    rank: int | None = None


def run(
    func: Callable[..., Result],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: tuple[int, int] | None = None,
    hosts: str | None = None,
    hostfile: str | PathLike[str] | None = None,
    host_discovery_script: str | None = None,
    start_timeout: int | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: str | PathLike[str] | None = None,
    disable_cache: bool | None = None,
    output_filename: str | PathLike[str] | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: Iterable[str] | None = None,
    executable: str | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[Result]:
    """Call `func(*args, **kwargs)` in `num_proc` new processes, and return the results by rank.

    The function calls `hvd.init()` itself. `executable` is the Python of the ranks. The other
    arguments mean what the horovodrun options of the same names do.

    `min_num_proc` or `host_discovery_script` makes the job elastic. The results are then those of
    its first `min_num_proc` ranks, or `num_proc`, as they are numbered in the end.

    Raises:
        ValueError: An argument is wrong. Nothing was started.
        RankError: The job failed.
    """
    from horovod.runner.function_job import run_function

    num_proc = _renamed("np", np, "num_proc", num_proc)
    min_num_proc = _renamed("min_np", min_np, "min_num_proc", min_num_proc)
    max_num_proc = _renamed("max_np", max_np, "max_num_proc", max_num_proc)
    interfaces = _renamed(
        "network_interface", network_interface, "network_interfaces", network_interfaces
    )
    if hosts is not None and hostfile is not None:
        raise ValueError("give either hosts or hostfile, not both")
    if use_gloo and use_mpi:
        raise ValueError("give either use_gloo or use_mpi, not both")
    if interfaces is not None and not isinstance(interfaces, str):
        interfaces = ",".join(interfaces)

    values = {
        "--num-proc": num_proc,
        "--hosts": hosts,
        "--hostfile": hostfile,
        "--start-timeout": start_timeout,
        "--ssh-port": ssh_port,
        "--ssh-identity-file": ssh_identity_file,
        "--output-filename": output_filename,
        "--mpi-args": mpi_args,
        "--network-interfaces": interfaces or None,
    }
    switches = {"--verbose": verbose, "--mpi": use_mpi, "--disable-cache": disable_cache}
    # The other elastic arguments do nothing without one of these.
    is_elastic = min_num_proc is not None or host_discovery_script is not None
    if is_elastic:
        switches["--mpi"] = False
        values["--min-np"] = min_num_proc
        values["--max-np"] = max_num_proc
        values["--slots-per-host"] = slots
        values["--reset-limit"] = reset_limit
        values["--host-discovery-script"] = host_discovery_script
    options = [f"{name}={value}" for name, value in values.items() if value is not None]
    options += [name for name, is_on in switches.items() if is_on]
    if is_elastic and cooldown_range is not None:
        options += ["--blacklist-cooldown-range", *_two_numbers(cooldown_range)]
    call = (func, tuple(args), dict(kwargs or {}))
    return run_function(call, min_num_proc or num_proc, options, executable, is_elastic)


def _two_numbers(pair: Any) -> list[str]:
    try:
        least, most = pair
        return [f"{least:d}", f"{most:d}"]
    except (TypeError, ValueError):
        raise ValueError(f"cooldown_range must be two integers, not {pair!r}") from None


def _renamed(old_name: str, old_value: Any, name: str, value: Any) -> Any:
    if old_value is None:
        return value
    warnings.warn(f"{old_name} is now called {name}", DeprecationWarning, stacklevel=3)
    return old_value
