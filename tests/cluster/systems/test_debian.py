"""`pip install .` on a new Debian, by the commands of docs/install.md."""

import os
import shutil

import pytest
from doc_snippets import snippets
from installing import CHECKOUT, assert_has_learnt, in_scripts_shell, run
from lab.software import debian_root

PYTHON_OF = {"bookworm": "3.11", "trixie": "3.13"}
# What pip needs of this machine to reach its index.
NETWORK_SETTINGS = "/etc/hosts", "/etc/resolv.conf", "/etc/pip.conf", "/etc/ssl/certs"

(STEPS,) = [each for each in snippets("install.md", "sh") if "pip install ." in each]
APT_STEP, OTHER_STEPS = STEPS.split("\n", 1)


def packages_of_the_manual():
    command = APT_STEP.removeprefix("sudo apt-get install ")
    assert command != APT_STEP
    return run("bash", "-c", f"echo {command}", cwd=CHECKOUT).split()


@pytest.fixture(scope="module", params=PYTHON_OF)
def suite(request):
    return request.param


@pytest.fixture(scope="module")
def home(suite, tmp_path_factory):
    """A copy of the checkout. It is /home in the root."""
    folder = tmp_path_factory.mktemp(suite)
    copy = 'git ls-files -z --cached --others --exclude-standard | xargs -0 cp --parents -t "$1"'
    in_scripts_shell(copy, folder)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def shell(suite, home):
    """Runs commands in the root, once Roundel is installed there."""
    root = debian_root(f"build-{suite}", suite, *packages_of_the_manual(), "ccache")
    ccache = in_scripts_shell('mkdir -p "$CCACHE_DIR" && echo "$CCACHE_DIR"').strip()
    enter = [
        "bwrap",
        "--unshare-pid",
        "--die-with-parent",
        "--ro-bind",
        root,
        "/",
        "--tmpfs",
        "/tmp",
    ]
    enter += ["--dev", "/dev", "--proc", "/proc", "--bind", home, "/home", "--chdir", "/home"]
    enter += ["--bind", ccache, "/var/cache", "--tmpfs", "/etc"]
    for path in [*root.glob("etc/*")]:
        if path.is_symlink():
            enter += ["--symlink", os.readlink(path), f"/etc/{path.name}"]
        else:
            enter += ["--ro-bind", path, f"/etc/{path.name}"]
    for path in NETWORK_SETTINGS:
        enter += ["--ro-bind-try", path, path]
    variables = {
        "PATH": "/usr/bin",
        "HOME": "/tmp",
        "CCACHE_DIR": "/var/cache",
        "CCACHE_BASEDIR": "/tmp",  # pip builds in a new folder there each time.
        "CMAKE_BUILD_PARALLEL_LEVEL": str(os.cpu_count()),
    }
    enter += ["env", *map("=".join, variables.items())]
    run(*enter, "bash", "-ec", OTHER_STEPS)
    return lambda script: run(*enter, "bash", "-ec", f". venv/bin/activate; {script}")


def test_it_uses_the_systems_libraries_and_has_the_gpu_kernels(suite, home, shell):
    (library,) = home.glob(f"venv/lib/python{PYTHON_OF[suite]}/site-packages/horovod/libhvd.so.1")
    assert "libgloo.so" in shell(f"ldd {library.relative_to(home)}")
    assert b".visible .entry" in library.read_bytes()


@pytest.fixture(scope="module")
def pytorch(suite, home, shell):
    """Installed from outside, where uv has a cache of these gigabytes."""
    version = PYTHON_OF[suite]
    target = home / f"venv/lib/python{version}/site-packages"
    script = 'UV_COMPILE_BYTECODE=0 "$uv" pip install --quiet --python "$python" "$@"'
    for words in ["torch", "numpy"], ["--no-deps", "mlxtend"]:
        in_scripts_shell(script, "--python-version", version, "--target", target, *words)


@pytest.mark.usefixtures("pytorch")
@pytest.mark.parametrize("shares_memory", [1, 0], ids=["shared memory", "tcp"])
def test_it_trains(shell, shares_memory):
    job = (
        f"horovodrun -np 2 HOROVOD_SHM={shares_memory} python examples/pytorch_mnist.py --epochs 2"
    )
    assert_has_learnt(shell(job))
