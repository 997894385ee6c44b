"""The wheel on the runtimes of RHEL 8: glibc 2.28, and the libstdc++ and libgcc of GCC 8.

They come from conda-forge. Nothing else of RHEL is there, and the kernel is this machine's.
"""

import platform
import re
import shutil
from pathlib import Path

import pytest
from installing import build_wheel
from lab.software import conda_environment
from sandbox import Sandbox

MACHINE = platform.machine()
GCC_RUNTIMES = "libstdc++.so.6", "libgcc_s.so.1"

REPORT_RUNTIMES = """
import os, horovod.torch as hvd
hvd.init()
if hvd.rank() == 0:
    print(os.confstr("CS_GNU_LIBC_VERSION"))
    (path,) = {line.split()[-1] for line in open("/proc/self/maps") if "/libstdc++" in line}
    print([b"GLIBCXX_3.4.%d" % last in open(path, "rb").read() for last in (25, 26)])
"""

# Each module has its own libstdc++, and throws and catches exceptions with it.
FAIL_IN_BOTH_FRAMEWORKS = """
import sys, os
sys.setdlopenflags(os.RTLD_GLOBAL | os.RTLD_NOW)
import horovod
sys.setdlopenflags(os.RTLD_NOW)
import torch, tensorflow as tf, horovod.torch, horovod.tensorflow as hvd
hvd.init()
compiled = tf.function(hvd.allreduce, jit_compile=True)
ways = (horovod.torch.allreduce, torch.ones), (hvd.allreduce, tf.ones), (compiled, tf.ones)
for allreduce, ones in ways:
    try:
        allreduce(ones(hvd.rank() + 1), name="uneven")
    except Exception as error:
        print("refused", "Mismatched" in str(error))
"""


@pytest.fixture(scope="module")
def system(tmp_path_factory):
    subdir = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}[MACHINE]
    runtimes = conda_environment(
        "rhel-8", f"sysroot_{subdir}=2.28", "libstdcxx-ng=8", "libgcc-ng=8", "coreutils"
    )
    root = tmp_path_factory.mktemp("system")
    libraries = root / "usr/lib64"
    shutil.copytree(runtimes / f"{MACHINE}-conda-linux-gnu/sysroot/lib64", libraries, symlinks=True)
    for name in GCC_RUNTIMES:
        shutil.copy(runtimes / "lib" / name, libraries)
    for name in "lib", "lib64":
        root.joinpath(name).symlink_to("usr/lib64")
    root.joinpath("usr/bin").mkdir()
    shutil.copy(runtimes / "bin/env", root / "usr/bin")
    return root


@pytest.fixture(scope="module")
def sandbox(system, tmp_path_factory):
    sandbox = Sandbox(tmp_path_factory.mktemp("user"), "3.11", system)
    for name in GCC_RUNTIMES:  # This Python brings newer ones along.
        newer = Path(sandbox.python_home, "lib", name)
        if newer.exists():
            sandbox.prefix += ["--ro-bind", system / "lib64" / name, newer.resolve()]
    tensorflow = "tensorflow-cpu" if MACHINE == "x86_64" else "tensorflow"
    wheels_for_rhel_8 = "--python-platform", f"{MACHINE}-manylinux_2_28"
    sandbox.install_from_the_index(*wheels_for_rhel_8, "torch", tensorflow)
    sandbox.install_from_the_index("--no-deps", "mlxtend")
    sandbox.install_roundel(build_wheel(tmp_path_factory.mktemp("dist")))
    yield sandbox
    shutil.rmtree(sandbox.environment.folder)


def test_the_ranks_run_on_the_runtimes_of_rhel_8(sandbox):
    output = sandbox.environment.launch("-c", REPORT_RUNTIMES, prefix=sandbox.prefix)
    assert "glibc 2.28\n" in output
    assert "[True, False]\n" in output


@pytest.mark.parametrize("example", ["pytorch_mnist.py", "tensorflow2_mnist.py"])
def test_it_trains(sandbox, example):
    sandbox.train(example)


def test_it_trains_over_tcp(sandbox):
    sandbox.environment.train(prefix=[*sandbox.prefix, "--setenv", "HOROVOD_SHM", "0"])


def test_errors_reach_both_frameworks_in_one_process(sandbox):
    output = sandbox.environment.launch("-c", FAIL_IN_BOTH_FRAMEWORKS, prefix=sandbox.prefix)
    assert re.findall(r"refused (\w+)", output) == ["True"] * 6, output
