"""What scripts/wheel makes, as binutils and pip see it."""

import platform
import re
import shlex
import zipfile

import pytest
from installing import CHECKOUT, Environment, run

pytestmark = pytest.mark.slow  # The wheel has a compiler of its own, so it needs a full build.

# Those of RHEL 8, without its libstdc++.
SYSTEM_LIBRARIES = r"(ld-linux.*|lib(c|dl|m|pthread|rt|gcc_s))\.so\.\d"
NEWEST = {"GLIBC": [2, 28], "GCC": [7, 0, 0]}

BOTH_GLOOS = """
import os, sys
sys.setdlopenflags(os.RTLD_GLOBAL | os.RTLD_NOW)
import {}, {}
sys.setdlopenflags(os.RTLD_NOW)
import horovod.torch as hvd
os.environ["HOROVOD_SHM"] = "0"
hvd.init()
torch.distributed.init_process_group("gloo")
theirs = torch.tensor([hvd.rank() + 1])
ours = hvd.allreduce(theirs, op=hvd.Sum)
torch.distributed.all_reduce(theirs)
print("sums", ours.item(), theirs.item(), horovod._native.__file__)
torch.distributed.destroy_process_group()
"""


@pytest.fixture(scope="module")
def unpacked(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder


@pytest.fixture(scope="module")
def binaries(unpacked):
    files = [each for each in unpacked.rglob("*") if each.is_file()]
    found = [each for each in files if each.read_bytes().startswith(b"\x7fELF")]
    assert {"horovodrun", "libhvd.so.1", "_native.abi3.so"} <= {each.name for each in found}
    return found


@pytest.fixture(scope="module")
def installed(dist, tmp_path_factory):
    """As a requirements file that was written for Horovod leaves it."""
    environment = Environment(tmp_path_factory.mktemp("a user's") / "venv")
    variables = {"HOROVOD_WITH_MPI": "1", "HOROVOD_GPU_OPERATIONS": "NCCL"}
    environment.pip(
        "install", "-f", dist, "-f", dist / "compat", "horovod==0.28.1", variables=variables
    )
    environment.borrow_frameworks()
    return environment


def test_its_tag_says_what_it_needs(wheel, binaries):
    assert wheel.name.endswith(f"-cp38-abi3-manylinux_2_28_{platform.machine()}.whl")
    for file in binaries:
        needs = run("readelf", "--version-info", file).partition("Version needs")[2]
        for family, version in re.findall(r"Name: (GLIBC|GCC)_(\S+)", needs):
            assert list(map(int, version.split("."))) <= NEWEST[family], file.name


def test_it_loads_only_its_own_libraries_and_the_runtimes(installed):
    for file in [installed.folder / "bin/horovodrun", *installed.site.glob("horovod/*.so*")]:
        for name, path in re.findall(r"(\S+) => (.*)", run("ldd", file)):
            assert re.fullmatch(SYSTEM_LIBRARIES, name) or path.startswith(str(installed.folder))


def test_its_libraries_export_only_their_entry_points(binaries):
    libraries = [each for each in binaries if ".so" in each.suffixes]
    names = run("nm", "--dynamic", "--defined-only", "--just-symbols", *libraries).split()
    others = {name for name in names if not name.lower().startswith("hvd_")}
    assert others == {"PyInit__native"}


def test_the_launcher_lends_no_code_to_a_sites_pmix(binaries):
    (launcher,) = [each for each in binaries if each.name == "horovodrun"]
    exports = run("nm", "--dynamic", "--defined-only", launcher)
    assert re.findall(r" [TW] (.*)", exports) == []


def test_it_has_the_gpu_kernels(unpacked):
    assert b".visible .entry" in unpacked.joinpath("horovod/libhvd.so.1").read_bytes()


def test_it_has_the_licences_of_what_it_bundles(unpacked):
    (folder,) = unpacked.glob("*.dist-info/licenses/bundled")
    listed = re.findall(r"^(\S+): \S+=", folder.joinpath("README.txt").read_text(), re.MULTILINE)
    assert {"gloo", "openssl", "libssh2", "libasio-dev"} <= set(listed)
    for name in listed:
        assert "copyright" in folder.joinpath(f"{name}.txt").read_text().lower()
    assert "Apache License" in folder.joinpath("common-licenses/Apache-2.0").read_text()


def test_the_name_horovod_brings_both_wheels(installed):
    lines = installed.pip("freeze", "--path", installed.site).splitlines()
    versions = dict(line.split("==") for line in lines if "==" in line)
    assert versions["horovod"] == f"0.28.1+roundel.{versions['roundel']}"


def test_it_trains(installed):
    installed.train()


@pytest.mark.parametrize("order", [("torch", "horovod"), ("horovod", "torch")], ids=" then ".join)
def test_it_works_beside_pytorchs_gloo(installed, order):
    output = installed.launch("-c", BOTH_GLOOS.format(*order))
    assert output.count(f"sums 3 3 {installed.site}") == 2


@pytest.mark.parametrize("option", ["--target", "--prefix"])
def test_the_launcher_runs_in_other_layouts(installed, wheel, tmp_path, option):
    installed.pip("install", "--no-deps", "--ignore-installed", option, tmp_path, wheel)
    (launcher,) = tmp_path.rglob("bin/horovodrun")
    assert run(launcher, "-np", "2", "echo", "hello").count("hello") == 2


def test_a_c_program_builds_against_it(installed, tmp_path):
    options = shlex.split(run(installed.python, "-m", "horovod.paths", "--cflags", "--libs"))
    run("cc", CHECKOUT / "benchmarks/one_allreduce.c", "-o", tmp_path / "program", *options)
    assert f"{installed.site}/horovod/libhvd.so.1" in run("ldd", tmp_path / "program")
    run(installed.folder / "bin/horovodrun", "-np", "2", tmp_path / "program")
