"""Brings the hosts up, and takes them down."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Sequence

from lab.host import DAEMONS, HOME, OTHER_UID, OTHER_USER, UID, USER, Host
from lab.network import Switches, address_of
from lab.ssh import start_sshd, write_keys


class Cluster(contextlib.ExitStack):
    """The hosts h1, h2, ..., for as long as its `with` block. Nothing of it outlives this process.

    Args:
        size: How many hosts.
        ipv6: Give them only fd00::N, instead of 10.77.0.N.
        wired: Join them by `eth0`. Otherwise the first `connect` gives them those addresses.
        sshd: Run one on port 22 of each.
        shared_home: Whether the user's home is one directory, or a copy on each.
        software: Folders whose bin and sbin replace or add to the system's programs.
    """

    def __init__(
        self,
        size: int,
        ipv6: bool = False,
        wired: bool = True,
        sshd: bool = True,
        shared_home: bool = True,
        software: Sequence[Path] = (),
    ) -> None:
        super().__init__()
        if os.geteuid() != 0:
            raise PermissionError("the test cluster needs root, to make namespaces and run sshd")
        if not DAEMONS.exists():
            raise FileNotFoundError(f"{DAEMONS} is missing; run scripts/setup --cluster")
        with contextlib.ExitStack() as undo:
            state = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="roundel-lab-")))
            addresses = {f"h{n}": address_of(n, ipv6=ipv6) for n in range(1, size + 1)}
            _write_state(state, addresses)
            self._switches = Switches()
            undo.callback(self._switches.shut_down)
            self.hosts = []
            for name in addresses:
                self.hosts.append(Host(name, state, shared_home, software))
                undo.callback(self.hosts[-1].shut_down)
            for host in self.hosts:
                host.await_boot()
            if wired:
                self.connect(["eth0"] * size, ipv6)
            if sshd:
                with ThreadPoolExecutor(4) as pool:
                    list(pool.map(start_sshd, self.hosts))
            self.push(undo.pop_all())

    def connect(self, names: Sequence[str], ipv6: bool = False, hosts: Sequence[Host] = ()) -> int:
        """Add a network, on which each host has the interface of that name. Return its number."""
        return self._switches.connect(hosts or self.hosts, names, ipv6)


def _write_state(state: Path, addresses: dict[str, str]) -> None:
    """Write what each host's /etc and /home start with."""
    etc, home = state / "etc", state / "home" / USER
    for folder in (etc, home.parent, home):
        folder.mkdir()
        folder.chmod(0o755)
    additions = {
        "passwd": (
            f"{USER}:*:{UID}:{UID}::{HOME}:/bin/bash\n"
            f"{OTHER_USER}:*:{OTHER_UID}:{OTHER_UID}::/tmp:/bin/bash\n"
            f"sshd:*:{UID + 1}:65534::/run/sshd:\n"
        ),
        "group": f"{USER}:*:{UID}:\n{OTHER_USER}:*:{OTHER_UID}:\n",
    }
    for name, lines in additions.items():
        shutil.copy(Path("/etc", name), etc)
        (etc / name).write_text((etc / name).read_text() + lines)
    known = "".join(f"{address} {name}\n" for name, address in addresses.items())
    (etc / "hosts").write_text(f"127.0.0.1 localhost\n::1 localhost\n{known}")
    # No name server is asked.
    (etc / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
    write_keys(state, [f"{name},{address}" for name, address in addresses.items()])
    for path in (home, *home.rglob("*")):
        os.chown(path, UID, UID)
