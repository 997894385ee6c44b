"""The choice of network interfaces, in the two steps that Ray Train takes."""

from __future__ import annotations

from typing import Any, Iterable


def detect_nics(settings: Any, all_host_names: object, node_workers: object = None) -> list[str]:
    """Return the interfaces that `settings.nics` names, or an empty list for any.

    It probes no host, because the ranks try all of each other's addresses when they connect.
    """
    nics = settings.nics or ()
    return nics.split(",") if isinstance(nics, str) else list(nics)


def nics_to_env_var(nics: Iterable[str]) -> dict[str, str]:
    """Return the variables that restrict a rank to these interfaces, if there are any.

    NCCL's variable is left to horovodrun, which keeps a value of the user's.
    """
    names = ",".join(nics)
    return {"HOROVOD_GLOO_IFACE": names} if names else {}
