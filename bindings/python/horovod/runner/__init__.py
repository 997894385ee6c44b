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

    Raises:
        ValueError: An argument is wrong, or asks for an elastic job. Nothing was started.
        RankError: The job failed.
    """
    from horovod.runner.function_job import run_function

    num_proc = _renamed("np", np, "num_proc", num_proc)
    min_num_proc = _renamed("min_np", min_np, "min_num_proc", min_num_proc)
    _renamed("max_np", max_np, "max_num_proc", max_num_proc)
    interfaces = _renamed(
        "network_interface", network_interface, "network_interfaces", network_interfaces
    )
    # The other elastic arguments do nothing without one of these.
    if min_num_proc is not None or host_discovery_script is not None:
        raise ValueError(
            "this version runs no elastic jobs, so it takes neither min_num_proc nor "
            "host_discovery_script"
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
    options = [f"{name}={value}" for name, value in values.items() if value is not None]
    options += [name for name, is_on in switches.items() if is_on]
    call = (func, tuple(args), dict(kwargs or {}))
    return run_function(call, num_proc, options, executable)


def _renamed(old_name: str, old_value: Any, name: str, value: Any) -> Any:
    if old_value is None:
        return value
    warnings.warn(f"{old_name} is now called {name}", DeprecationWarning, stacklevel=3)
    return old_value
