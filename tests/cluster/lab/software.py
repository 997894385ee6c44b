"""Downloads other systems' software, once, into the cache of the scripts."""

from __future__ import annotations

import os
import shutil
import subprocess
from pathlib import Path
from typing import Callable

_CACHE = Path(os.environ.get("ROUNDEL_CACHE_DIR", "/var/cache/roundel"), "systems")


def cached(name: str, inputs: str, fill: Callable[[Path], object]) -> Path:
    """Return the cache's folder `name`. `fill` creates it, unless it has done so for `inputs`."""
    folder, record = _CACHE / name, _CACHE / f"{name}.inputs"
    if not record.exists() or record.read_text() != inputs:
        _CACHE.mkdir(parents=True, exist_ok=True)
        record.unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        fill(folder)
        record.write_text(inputs)
    return folder


def conda_environment(name: str, *packages: str) -> Path:
    """Return the prefix of an environment with these packages of conda-forge."""
    conda = shutil.which("micromamba") or shutil.which("conda")
    if conda is None:
        raise FileNotFoundError(f"{name} comes from conda-forge; put micromamba on the PATH")
    create = [conda, "create", "--quiet", "--yes", "--override-channels", "-c", "conda-forge"]
    return cached(
        name,
        " ".join(packages),
        lambda folder: subprocess.run([*create, "--prefix", folder, *packages], check=True),
    )


def debian_root(name: str, suite: str, *packages: str) -> Path:
    """Return a root of Debian's `suite` with these packages. None of their daemons is started."""

    def install(root: Path) -> None:
        mirrors = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
        mirror = subprocess.check_output(mirrors, text=True).split()[0]
        # The mount namespace keeps debootstrap's mounts from outliving it.
        subprocess.run(
            ["unshare", "--mount", "debootstrap", "--variant=minbase", suite, root, mirror],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        policy = root / "usr/sbin/policy-rc.d"
        policy.write_text("#!/bin/sh\nexit 101\n")
        policy.chmod(0o755)
        apt = ["chroot", root, "apt-get", "install", "-qq", "--no-install-recommends", *packages]
        environment = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
        subprocess.run(apt, check=True, env=environment, stdout=subprocess.DEVNULL)

    return cached(name, " ".join([suite, *packages]), install)


def unpacked_packages(name: str, *packages: str) -> Path:
    """Return a folder with the files of these Debian packages, which are not installed."""

    def unpack(folder: Path) -> None:
        folder.mkdir()
        script = 'apt-get download -qq "$@"; for f in *.deb; do dpkg-deb -x $f .; rm $f; done'
        subprocess.run(["sh", "-ec", script, "sh", *packages], cwd=folder, check=True)

    return cached(name, " ".join(packages), unpack)
