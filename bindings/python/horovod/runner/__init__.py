"""`horovod.run`. Every rank imports this module, so it imports almost nothing itself."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # Importing typing would take longer than all of horovod.
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping
    from os import PathLike
    from typing import Any, TypeVar

    Result = TypeVar("Result")

__all__ = ["RankError", "run"]


class RankError(RuntimeError):
    """A job that runs a function has failed. If the function raised, that is the `__cause__`.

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

    `min_num_proc` or `host_discovery_script` makes the job elastic. The results are then those of
    its first `min_num_proc` ranks, or else `num_proc`, as they are numbered at the end. A rank that
    was lost after another had finished gives None.

    Args:
        func: The function to run. It calls `hvd.init()` itself. The function, its arguments and its
            result are sent with cloudpickle.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        num_proc: The number of ranks. For an elastic job, the number to start with.
        min_num_proc: The fewest workers of an elastic job, as `--min-np`.
        max_num_proc: The most workers of an elastic job, as `--max-np`.
        slots: The slots of each discovered host of an elastic job, as `--slots-per-host`.
        reset_limit: How often the workers of an elastic job may change.
        cooldown_range: The least and most seconds for which an elastic job blacklists a host.
        hosts: The hosts and their slots, such as "a:4,b:4".
        hostfile: A file that lists the hosts, in place of `hosts`.
        host_discovery_script: A command that prints the current hosts of an elastic job.
        start_timeout: As `--start-timeout`.
        ssh_port: As `--ssh-port`.
        ssh_identity_file: As `--ssh-identity-file`.
        disable_cache: As `--disable-cache`.
        output_filename: A folder that also gets each rank's output.
        verbose: If true, as `--verbose`.
        use_gloo: Start the ranks with horovodrun's own agents, which is the default.
        use_mpi: Start the ranks with mpirun, as `--mpi`. An elastic job ignores it.
        mpi_args: More arguments for mpirun.
        network_interface: Deprecated form of `network_interfaces`. If given, it is used instead.
        network_interfaces: The names of the only network interfaces to use between hosts.
        executable: The Python of the ranks. The default is this one, with the caller's `sys.path`.
        np: Deprecated form of `num_proc`. If given, it is used instead.
        min_np: Deprecated form of `min_num_proc`. If given, it is used instead.
        max_np: Deprecated form of `max_num_proc`. If given, it is used instead.

    Raises:
        ValueError: An argument is wrong. Nothing was started.
        RankError: The job failed.
    """
    from horovod.runner.function_job import run_function
    from horovod.runner.launcher import (
        Launcher,
        format_cooldown,
        format_interfaces,
        format_options,
        renamed,
    )

    num_proc = renamed("np", np, "num_proc", num_proc)
    min_num_proc = renamed("min_np", min_np, "min_num_proc", min_num_proc)
    max_num_proc = renamed("max_np", max_np, "max_num_proc", max_num_proc)
    interfaces = renamed(
        "network_interface", network_interface, "network_interfaces", network_interfaces
    )
    if hosts is not None and hostfile is not None:
        raise ValueError("give either hosts or hostfile, not both")
    if use_gloo and use_mpi:
        raise ValueError("give either use_gloo or use_mpi, not both")

    values = {
        "--num-proc": num_proc,
        "--hosts": hosts,
        "--hostfile": hostfile,
        "--start-timeout": start_timeout,
        "--ssh-port": ssh_port,
        "--ssh-identity-file": ssh_identity_file,
        "--output-filename": output_filename,
        "--mpi-args": mpi_args,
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
    options = [*format_options(values), *format_interfaces(interfaces)]
    options += [name for name, is_on in switches.items() if is_on]
    options += format_cooldown(cooldown_range if is_elastic else None)
    call, count = (func, tuple(args), dict(kwargs or {})), min_num_proc or num_proc
    # The function may use modules beside the caller's script. Another Python keeps its own path.
    folders = sys.path if executable in (None, sys.executable) else []
    results = run_function(Launcher(options), [executable or sys.executable], call, count, folders)
    return [results.get(rank) for rank in range(count)]  # type: ignore[misc]
