"""Passes rank 0's rendezvous address to the other ranks, if horovodrun has not started them.

The address holds the job's secret, and anybody can read PyTorch's store. So the address goes into
a file that only its owner can read, and the store carries only that file's name.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
import tempfile
from pathlib import Path
from typing import Any

from horovod.common.exceptions import HorovodInternalError
from horovod.common.membership import ExternalGroup

_DIRECTORY_VARIABLE = "HOROVOD_RENDEZVOUS_DIR"
_SECRET_VARIABLE = "HOROVOD_SECRET"


def external_group(store: Any, rank: int, size: int) -> ExternalGroup:
    """Return the argument for `init` that forms a job of the ranks that share this store."""

    def broadcast(address: bytes) -> bytes:
        # torchrun's store outlives a group, so each rendezvous needs a new key.
        key = f"hvd/address/{(store.add('hvd/arrivals', 1) - 1) // size}"
        if os.environ.get(_SECRET_VARIABLE):
            # The runtime then derives the job's secret from that one, and the address holds none.
            if rank == 0:
                store.set(key, address)
            return bytes(store.get(key))
        if rank == 0:
            _offer_file(store, key, address, size)
            return address
        return _fetch_file(store, key, rank)

    return ExternalGroup(rank, size, broadcast)


def _offer_file(store: Any, key: str, address: bytes, size: int) -> None:
    token = secrets.token_bytes(16)
    try:
        path = _write_first(_places(token), address)
    finally:
        store.set(key, token)  # If there is no file, the others fail too instead of waiting.
    try:
        complaints = [bytes(store.get(f"{key}/{rank}")) for rank in range(1, size)]
    finally:
        path.unlink()
    for complaint in filter(None, complaints):
        raise _failure(complaint.decode(errors="replace"))


def _write_first(paths: list[Path], address: bytes) -> Path:
    reasons = []
    for path in paths:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(address)
            return path
        except OSError as error:
            reasons.append(str(error))
    raise _failure(f"rank 0 cannot write its address ({'; '.join(reasons)})")


def _fetch_file(store: Any, key: str, rank: int) -> bytes:
    paths = _places(bytes(store.get(key)))
    for path in paths:
        with contextlib.suppress(OSError):
            address = _read_own(path)
            store.set(f"{key}/{rank}", "")
            return address
    complaint = f"rank {rank} on {socket.gethostname()} cannot read rank 0's file {paths[0]}"
    store.set(f"{key}/{rank}", complaint)
    raise _failure(complaint)


def _read_own(path: Path) -> bytes:
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        if os.fstat(file.fileno()).st_uid != os.geteuid():
            raise PermissionError(f"{path} belongs to another user")
        return file.read()


def _places(token: bytes) -> list[Path]:
    """Return where the file may be. The last serves a job on one host whose home is read-only."""
    name = f"job-{token.hex()}"
    if chosen := os.environ.get(_DIRECTORY_VARIABLE):
        return [Path(chosen, name)]
    home = Path(os.path.expanduser("~"), ".horovod/rendezvous", name)
    return [home, Path(tempfile.gettempdir(), f"horovod-{name}")]


def _failure(reason: str) -> HorovodInternalError:
    return HorovodInternalError(
        f"The ranks cannot find each other: {reason}. Start the job with horovodrun; or set "
        f"{_DIRECTORY_VARIABLE} to a directory that all hosts share; or set {_SECRET_VARIABLE} to "
        "the same random text on every rank"
    )
