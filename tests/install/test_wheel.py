"""What scripts/wheel makes, as binutils and pip see it."""

import platform
import re
import shlex
import zipfile

import pytest
from doc_snippets import snippets
from installing import CHECKOUT, Environment, attempt, run

# Those of RHEL 9.
SYSTEM_LIBRARIES = r"libc\.so\.6|libm\.so\.6|libgcc_s\.so\.1|libstdc\+\+\.so\.6|ld-linux.*"
NEWEST = {"GLIBC": [2, 34], "GLIBCXX": [3, 4, 29], "CXXABI": [1, 3, 13]}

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
    assert wheel.name.endswith(f"-cp38-abi3-manylinux_2_34_{platform.machine()}.whl")
    for file in binaries:
        needs = run("readelf", "--version-info", file).partition("Version needs")[2]
        for family, version in re.findall(r"Name: (GLIBC|GLIBCXX|CXXABI)_(\S+)", needs):
            assert list(map(int, version.split("."))) <= NEWEST[family], file.name


def test_it_loads_only_its_own_libraries_and_the_runtimes(installed):
    for file in [installed.folder / "bin/horovodrun", *installed.site.glob("horovod/*.so*")]:
        for name, path in re.findall(r"(\S+) => (.*)", run("ldd", file)):
            assert re.fullmatch(SYSTEM_LIBRARIES, name) or path.startswith(str(installed.folder))


def test_no_symbol_of_gloo_keeps_its_name(binaries):
    tables = "".join(run("nm", "--dynamic", "--just-symbols", each) for each in binaries)
    assert "roundel__ZN4gloo" in tables
    assert not re.findall(r"^_ZN4gloo.*", tables, re.MULTILINE)


def test_it_has_the_licences_of_what_it_bundles(unpacked, binaries):
    (folder,) = unpacked.glob("*.dist-info/licenses/bundled")
    packages = " ".join(each.name for each in folder.glob("*.txt"))
    bundled = {each.name.partition("-roundel")[0] for each in binaries if "-roundel" in each.name}
    assert "libgloo" in bundled
    known_as = {"libcrypto": "libssl", "libz": "zlib"}
    assert [name for name in bundled if known_as.get(name, name) not in packages] == []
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
def test_the_launcher_finds_its_libraries_in_other_layouts(installed, wheel, tmp_path, option):
    installed.pip("install", "--no-deps", "--ignore-installed", option, tmp_path, wheel)
    (launcher,) = tmp_path.rglob("bin/horovodrun")
    assert run(launcher, "-np", "2", "echo", "hello").count("hello") == 2


def test_a_c_program_builds_against_it(installed, tmp_path):
    options = shlex.split(run(installed.python, "-m", "horovod.paths", "--cflags", "--libs"))
    run("cc", CHECKOUT / "benchmarks/one_allreduce.c", "-o", tmp_path / "program", *options)
    assert f"{installed.site}/horovod/libhvd.so.1" in run("ldd", tmp_path / "program")
    run(installed.folder / "bin/horovodrun", "-np", "2", tmp_path / "program")


def test_the_manuals_check_passes(installed):
    (check,) = [each for each in snippets("install.md", "sh") if "--check-build" in each]
    path = {"PATH": str(installed.python.parent)}
    assert "[X] PyTorch" in run("/bin/sh", "-ec", check, variables=path)


@pytest.mark.parametrize(
    "record", ["horovod-0.28.1.dist-info", "horovod-0.28.1-py3.11.egg-info", "Horovod-0.28.1.egg"]
)
def test_the_original_beside_it_is_named(installed, tmp_path, record):
    command = installed.python, "-W", "error", "-c", "import horovod"
    variables = {"PYTHONPATH": str(tmp_path)}
    assert run(*command, variables=variables) == ""
    tmp_path.joinpath(record).mkdir()
    complaint = attempt(*command, variables=variables).stdout
    assert f"The original Horovod 0.28.1 is installed in {tmp_path}" in complaint
    assert "pip uninstall horovod roundel" in complaint
