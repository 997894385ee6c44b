"""Keys for the cluster's user and hosts, and sshd."""

from __future__ import annotations

import shlex
import subprocess
from pathlib import Path
from typing import Sequence

from lab.host import USER, Host, wait_until

_SSHD_CONFIG = """\
HostKey /etc/ssh/lab_host_key
UsePAM no
PasswordAuthentication no
KbdInteractiveAuthentication no
PidFile none
KexAlgorithms curve25519-sha256
"""


def write_keys(state: Path, names: Sequence[str]) -> None:
    """Let the user log in everywhere, and know every host under these names."""
    system, user = state / "etc/ssh", state / "home" / USER / ".ssh"
    system.mkdir()
    user.mkdir(mode=0o700)
    (system / "sshd_config").write_text(_SSHD_CONFIG)
    host_key = _generate(system / "lab_host_key")
    (user / "authorized_keys").write_text(_generate(user / "id_ed25519"))
    (user / "known_hosts").write_text("".join(f"{name} {host_key}" for name in names))


def start_sshd(host: Host, port: int = 22, options: Sequence[str] = ()) -> None:
    """`options` are settings of sshd_config, such as "Ciphers=aes256-ctr"."""
    log = f"/run/lab/sshd-{port}.log"
    settings = " ".join(f"-o {shlex.quote(option)}" for option in options)
    host.administer(f"/usr/sbin/sshd -f /etc/ssh/sshd_config -p {port} -E {log} {settings}")
    wait_until(lambda: "Server listening" in host.path(log).read_text(), f"sshd on {host.name}")


def remove_ssh_program(host: Host) -> None:
    """Make horovodrun on this host log in through libssh2."""
    host.administer("mount --bind /dev/null /usr/bin/ssh")


def _generate(path: Path) -> str:
    subprocess.run(
        ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", path], check=True
    )
    return path.with_suffix(".pub").read_text()
