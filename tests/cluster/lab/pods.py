"""Runs the pods of Kubernetes manifests on the test cluster's hosts, as a kubelet would.

The image is this machine's programs, with the user, the examples and the PATH of deploy/Dockerfile.
"""

from __future__ import annotations

import base64
import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any, Iterator, Mapping

from lab.host import CHECKOUT, HANG_GUARD, Host, wait_until
from lab.network import address_of

_HOME = "/home/horovod"
_ACCOUNT = f"horovod:*:1000:1000::{_HOME}:/bin/bash\n"

Manifest = Mapping[str, Any]


class Pod(contextlib.ExitStack):
    """Its one container runs for as long as the `with` block, and ends with its first process.

    Args:
        host: Gives it its network, so a host takes one pod that listens.
        name: Its host name.
        spec: The pod's part of a manifest.
        objects: The ConfigMaps and Secrets that it may mount.
    """

    def __init__(self, host: Host, name: str, spec: Manifest, objects: list[Manifest]) -> None:
        super().__init__()
        (container,) = spec["containers"]
        self._host, self._folder = host, host.administer("mktemp -d").strip()
        self.callback(host.administer, f"rm -rf {self._folder}")
        self._log = host.path(self._folder) / "log"
        # The pod's own entry is in its /etc/hosts. Nothing but `publish` tells it of others.
        self._names = f"127.0.0.1 localhost\n{address_of(int(host.name[1:]))} {name}\n"
        self.publish({})

        mounts = [*self._image_mounts(), *self._volume_mounts(spec, objects)]
        user = spec["securityContext"]
        variables = {each["name"]: _expand(each["value"], {}) for each in container.get("env", [])}
        words = [
            *("bwrap", "--unshare-pid", "--as-pid-1", "--unshare-uts", "--hostname", name, *mounts),
            *("--chdir", _HOME, "setpriv", "--no-new-privs", "--clear-groups"),
            *(f"--reuid={user['runAsUser']}", f"--regid={user['runAsGroup']}"),
            *("--inh-caps=-all", "--bounding-set=-all"),
            *(_expand(word, variables) for word in container["command"]),
        ]
        variables = {"HOME": _HOME, "USER": "horovod", **variables}
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                **host.command(*words, root=True, cwd="/", variables=variables),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.callback(self._process.wait)
        self.callback(self._kill)

    def publish(self, names: Mapping[str, Host]) -> None:
        """Let the pod resolve these names, and no others."""
        lines = [f"{address_of(int(host.name[1:]))} {name}\n" for name, host in names.items()]
        self._write("hosts", (self._names + "".join(lines)).encode())

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def await_log(self, text: str, count: int = 1) -> None:
        wait_until(lambda: self.log().count(text) >= count or not self.is_running(), text)
        assert self.log().count(text) >= count, self.log()

    def is_running(self) -> bool:
        return self._process.poll() is None

    def status(self) -> int:
        """Wait for the pod's end."""
        return self._process.wait(3 * HANG_GUARD)

    def signal(self, number: int) -> None:
        """Only the container's first process gets it."""
        keeper = Host.pid_of(self._process)
        os.kill(int(Path(f"/proc/{keeper}/task/{keeper}/children").read_text()), number)

    def _kill(self) -> None:
        def has_ended() -> bool:
            with contextlib.suppress(OSError, IndexError, ValueError):
                self.signal(signal.SIGKILL)
            return not self.is_running()

        wait_until(lambda: not self.is_running() or has_ended(), "the end of a pod")

    def _write(self, name: str, content: bytes) -> None:
        file = self._host.path(self._folder) / name
        file.write_bytes(content)
        file.chmod(0o644)

    def _image_mounts(self) -> Iterator[object]:
        folder = self._folder
        self._write("passwd", f"root:*:0:0::/root:/bin/bash\n{_ACCOUNT}".encode())
        self._host.administer(
            f"{CHECKOUT}/deploy/image/arrange-examples {folder}/examples\n"
            f"install -d -o 1000 -g 1000 {folder}/home"
        )
        yield from ("--proc", "/proc", "--dev", "/dev", "--perms", "1777", "--tmpfs", "/tmp")
        yield from _mount("--bind", f"{folder}/home", _HOME)
        shared = ["/bin", "/etc", "/lib", "/lib64", "/sbin", "/sys", "/usr", CHECKOUT]
        for path in (*shared, sys.base_prefix):
            yield from _mount("--ro-bind-try", path, path)
        for path in ("/etc/hosts", "/etc/passwd", "/horovod/examples"):
            yield from _mount("--ro-bind", f"{folder}/{Path(path).name}", path)

    def _volume_mounts(self, spec: Manifest, objects: list[Manifest]) -> Iterator[object]:
        volumes = {volume["name"]: volume for volume in spec.get("volumes", [])}
        for name, volume in volumes.items():
            # As with Kubernetes, root owns it all, and the folder is writable for everyone.
            self._host.administer(f"mkdir -m 1777 {self._folder}/{name}")
            for file, content in _files_of(volume, objects).items():
                self._write(f"{name}/{file}", content)
        for mount in spec["containers"][0].get("volumeMounts", []):
            option = "--bind" if "emptyDir" in volumes[mount["name"]] else "--ro-bind"
            source = Path(self._folder, mount["name"], mount.get("subPath", ""))
            yield from _mount(option, source, mount["mountPath"])


def _mount(option: str, source: object, target: object) -> Iterator[object]:
    # bwrap would make the parents for root alone.
    for parent in reversed(Path(str(target)).parents):
        yield from ("--dir", parent)
    yield from (option, source, target)


def _files_of(volume: Manifest, objects: list[Manifest]) -> dict[str, bytes]:
    data = {(each["kind"], each["metadata"]["name"]): each.get("data") for each in objects}
    if "configMap" in volume:
        texts: Any = data["ConfigMap", volume["configMap"]["name"]]
        return {name: text.encode() for name, text in texts.items()}
    if "secret" in volume:
        texts = data["Secret", volume["secret"]["secretName"]]
        return {name: base64.b64decode(text, validate=True) for name, text in texts.items()}
    return {}


def _expand(text: str, variables: Mapping[str, str]) -> str:
    """Kubernetes turns $$ into $, and $(NAME) into that variable if the manifest sets it."""
    return re.sub(
        r"\$\$|\$\((\w+)\)",
        lambda found: variables.get(found[1], found[0]) if found[1] else "$",
        text,
    )
