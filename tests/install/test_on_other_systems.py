"""The wheel where nothing of its build is: on a bare Debian, and on RHEL 9's runtimes."""

import os
import platform
import shutil

import pytest
from installing import Environment, in_scripts_shell, run

pytestmark = pytest.mark.slow

OLDEST_PYTHON, NEWEST_PYTHON = "3.8", "3.15"


def from_conda_forge(name, *packages):
    script = '[[ -d $cache/$1 ]] || create_from_conda_forge "$cache/$1" "${@:2}"; echo "$cache/$1"'
    return in_scripts_shell(script, name, *packages).splitlines()[-1]


@pytest.fixture(scope="module")
def bare_debian(tmp_path_factory):
    root = tmp_path_factory.mktemp("debian")
    sources = run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Codename: bookworm")
    script = 'as_root debootstrap --variant=minbase bookworm "$@"'
    in_scripts_shell(script, root, sources.split()[0])
    packages = run("dpkg-query", f"--root={root}", "--show", "--showformat", "${Package}\n").split()
    of_a_build = (
        "gcc ",
        "g++",
        "cpp",
        "clang",
        "libgloo",
        "libspdlog",
        "libhwloc",
        "libssh2",
        "libhwy",
    )
    assert [each for each in packages if f"{each} ".startswith(of_a_build)] == []
    yield root
    in_scripts_shell('as_root rm -rf "$1"', root)


class Sandbox:
    """A new environment, and the command that enters a system with only it and its Python."""

    def __init__(self, folder, python_version, system):
        python = from_conda_forge(f"python-{python_version}", f"python={python_version}")
        self.environment = Environment(folder / "venv", f"{python}/bin/python")
        self.prefix = ["bwrap", "--unshare-net", "--unshare-pid", "--die-with-parent", "--clearenv"]
        for path in system.iterdir():
            self.prefix += ["--ro-bind", path, f"/{path.name}"] * (path.name not in ("var", "root"))
        self.prefix += ["--dev", "/dev", "--proc", "/proc", "--tmpfs", "/tmp"]
        self.prefix += ["--tmpfs", "/home", "--ro-bind", python, python, "--bind", folder, folder]

    def install_from_the_index(self, *requirements):
        script = 'UV_COMPILE_BYTECODE=0 "$uv" pip install --quiet --python "$@"'
        in_scripts_shell(script, self.environment.python, *requirements)

    def install_pytorch(self):
        self.install_from_the_index("torch", "numpy")
        self.install_from_the_index("--no-deps", "mlxtend")

    def install_roundel(self, wheel):
        self.install_from_the_index("cloudpickle", "packaging")
        copy = shutil.copy(wheel, self.environment.folder)
        run(*self.prefix, self.environment.python, "-m", "pip", "install", "--no-index", copy)

    def train(self):
        self.environment.train(prefix=self.prefix)


@pytest.mark.parametrize("is_pytorch_first", [True, False], ids=["torch first", "torch second"])
@pytest.mark.parametrize("python", [OLDEST_PYTHON, NEWEST_PYTHON])
def test_it_trains_on_a_bare_debian(wheel, bare_debian, tmp_path, python, is_pytorch_first):
    sandbox = Sandbox(tmp_path, python, bare_debian)
    if is_pytorch_first:
        sandbox.install_pytorch()
    sandbox.install_roundel(wheel)
    if not is_pytorch_first:
        sandbox.install_pytorch()
    sandbox.train()


def test_it_trains_on_the_runtimes_of_rhel_9(wheel, bare_debian, tmp_path):
    flavour = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}[platform.machine()]
    runtimes = from_conda_forge("rhel-9", f"sysroot_{flavour}=2.34", "libstdcxx-ng=11")
    system = tmp_path / "system"
    libraries = system / "usr/lib64"
    sysroot = f"{runtimes}/{platform.machine()}-conda-linux-gnu/sysroot"
    shutil.copytree(f"{sysroot}/lib64", libraries, symlinks=True)
    for name in ("libstdc++.so.6", "libgcc_s.so.1"):
        shutil.copy(f"{runtimes}/lib/{name}", libraries)
    os.symlink("usr/lib64", system / "lib64")
    system.joinpath("usr/bin").mkdir()
    shutil.copy(bare_debian / "usr/bin/env", system / "usr/bin")
    versions = run("readelf", "--version-info", libraries / "libstdc++.so.6")
    assert "GLIBCXX_3.4.29" in versions
    assert "GLIBCXX_3.4.30" not in versions
    assert b"stable release version 2.34." in libraries.joinpath("libc.so.6").read_bytes()

    sandbox = Sandbox(tmp_path, OLDEST_PYTHON, system)
    # Or this Python would bring a newer one along.
    own = from_conda_forge(f"python-{OLDEST_PYTHON}", f"python={OLDEST_PYTHON}")
    if os.path.exists(f"{own}/lib/libstdc++.so.6"):
        newer = os.path.realpath(f"{own}/lib/libstdc++.so.6")
        sandbox.prefix += ["--ro-bind", libraries / "libstdc++.so.6", newer]
    sandbox.install_pytorch()
    sandbox.install_roundel(wheel)
    sandbox.train()
