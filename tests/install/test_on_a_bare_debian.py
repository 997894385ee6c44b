"""The wheel where nothing of its build is, on the oldest and the newest Python."""

import pytest
from installing import in_scripts_shell, run
from sandbox import Sandbox

pytestmark = pytest.mark.slow

OLDEST_PYTHON, NEWEST_PYTHON = "3.8", "3.15"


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
