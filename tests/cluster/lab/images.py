"""Builds the CPU image of deploy/Dockerfile with buildah, and asks no registry for anything."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from lab.host import CHECKOUT
from lab.software import cached, debian_root

IMAGE = "roundel:0.1.0-cpu"
PAUSE_IMAGE = "pause:lab"  # Kubernetes runs it in every pod, to hold the pod's namespaces.

_PACKAGES = ("buildah", "catatonit", "containerd", "containernetworking-plugins", "crun")
_SITE_CERTIFICATES = Path("/usr/local/share/ca-certificates")


def container_tools() -> Path:
    """Return a folder in which Debian's container tools are unpacked, to be laid over /usr.

    Installing them would start containerd on this machine. The folder also has those of their
    dependencies that the machine lacks.
    """

    def unpack(folder: Path) -> None:
        for name in ("bin", "lib", "sbin"):
            (folder / "usr" / name).mkdir(parents=True)
            (folder / name).symlink_to(f"usr/{name}")
        with tempfile.TemporaryDirectory() as downloads:
            os.chmod(downloads, 0o755)  # apt downloads as a user of its own.
            apt = ["apt-get", "-qq", "-o", f"Dir::Cache::Archives={downloads}", "install"]
            options = ["--download-only", "--reinstall", "--no-install-recommends"]
            subprocess.run(["apt-get", "-qq", "update"], check=False)
            subprocess.run([*apt, "-o", "Debug::NoLocking=1", *options, *_PACKAGES], check=True)
            for package in Path(downloads).glob("*.deb"):
                files = subprocess.check_output(["dpkg-deb", "--fsys-tarfile", package])
                tar = ["tar", "--extract", "--keep-directory-symlink"]
                subprocess.run(tar, input=files, cwd=folder, check=True)

    return cached("container-tools", " ".join(_PACKAGES), unpack)


def image_archives() -> Path:
    """Return a folder with roundel.tar and pause.tar, as `docker save` writes them."""
    return cached("images", image_inputs(), _build)


@functools.cache
def image_inputs() -> str:
    """Return a digest of all that goes into the images."""
    lines = (CHECKOUT / ".dockerignore").read_text().splitlines()
    ignored = [f":(exclude,glob){line}" for line in lines if re.match(r"[^#]", line)]
    git = ["git", "-c", "safe.directory=*", "ls-files", "-z", "-co", "--exclude-standard"]
    names = subprocess.check_output([*git, *ignored], cwd=CHECKOUT, text=True).split("\0")
    digest = hashlib.sha256()
    for name in sorted(names):
        if (CHECKOUT / name).is_file():
            digest.update(name.encode() + b"\0" + (CHECKOUT / name).read_bytes())
    return digest.hexdigest()


def _build(folder: Path) -> None:
    tools, base = container_tools(), debian_root("bookworm-with-ccache", "bookworm", "ccache")
    # A site's proxy in front of PyPI may have a certificate authority of its own.
    if _SITE_CERTIFICATES.exists():
        shutil.copytree(_SITE_CERTIFICATES, f"{base}{_SITE_CERTIFICATES}", dirs_exist_ok=True)
    # With a compiler cache, a later build compiles only what has changed.
    settings = "cache_dir = /mnt\nbase_dir = /source\nhash_dir = false\n"
    (base / "etc/ccache.conf").write_text(settings)
    compiler_cache = folder.parents[1] / "ccache"
    compiler_cache.mkdir(exist_ok=True)
    folder.mkdir()
    script = Path(__file__).with_name("build_images.sh")
    isolated = ["unshare", "--mount", "--pid", "--uts", "--kill-child", "--mount-proc", "bash"]
    arguments = [tools, base, compiler_cache, CHECKOUT, IMAGE, PAUSE_IMAGE]
    subprocess.run([*isolated, script, *map(str, arguments)], cwd=folder, check=True)
