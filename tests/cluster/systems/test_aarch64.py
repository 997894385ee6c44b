"""The cross build for AArch64, under QEMU's emulation of user programs.

Emulation on x86-64 keeps that processor's stronger memory ordering, so it cannot show such faults.
"""

import os
import re
import shutil
import zipfile

import pytest
from installing import CHECKOUT, build_wheel, in_scripts_shell, run
from lab.software import conda_environment, debian_root

BUILD = CHECKOUT / "build/wheel-aarch64"
# QEMU's nearest models. They have NEON alone, SVE of 256 bits, and SVE2 of 128 bits.
GRAVITON_2, GRAVITON_3, GRACE = "neoverse-n1", "neoverse-v1", "neoverse-n2"

# Only the programs in this user namespace see the handler. Before Linux 6.7, the mount fails.
REGISTER_AND_RUN = r"""
mount -t binfmt_misc none /proc/sys/fs/binfmt_misc
elf='\x7fELF\x02\x01\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x02\x00\xb7\x00'
mask='\xff\xff\xff\xff\xff\xff\xff\x00\xff\xff\xff\xff\xff\xff\xff\xff\xfe\xff\xff\xff'
echo ":aarch64:M::$elf:$mask:$0:PF" >/proc/sys/fs/binfmt_misc/register
exec "$@"
"""

TRAINING = """
import platform, torch, horovod.torch as hvd
from horovod.torch.gradients.memory import is_shared
hvd.init()

def train(rows, wrap):
    torch.manual_seed(0)
    model, inputs = torch.nn.Linear(256, 256), torch.randn(2, 4, 256)[rows]
    optimizer = wrap(torch.optim.SGD(model.parameters(), lr=1))
    for _ in range(3):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
    return model.weight

alone = train(slice(None), lambda optimizer: optimizer)
together = train(hvd.rank(), hvd.DistributedOptimizer)
torch.testing.assert_close(together, alone)
print("trained on", platform.machine(), hvd.size(), is_shared(together.grad))
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    return build_wheel(folder, "--for", "aarch64", CMAKE_ARGS="-DHVD_BUILD_TESTS=ON")


@pytest.fixture(scope="module")
def programs(wheel):
    targets = "common_tests", "net_tests", "backends_tests", "runtime_tests", "c_interface_test"
    in_scripts_shell('cmake --build "$1" --target "${@:2}"', BUILD, *targets)
    return BUILD / "bin"


@pytest.fixture(scope="module")
def sysroot(wheel):
    """The glibc 2.28 that the wheel was built against."""
    return re.search(r'"-L" "(.*?)"', (BUILD / "tests/common/CTestTestfile.cmake").read_text())[1]


@pytest.fixture(scope="module")
def emulate(sysroot, tmp_path_factory):
    """Runs a command for which AArch64's programs start as if they were native."""
    # Debian 12's QEMU lacks PR_SET_CHILD_SUBREAPER, which the launcher needs.
    qemu = tmp_path_factory.mktemp("qemu") / "qemu-aarch64"
    qemu.symlink_to(debian_root("qemu", "trixie", "qemu-user") / "usr/bin/qemu-aarch64")
    enter = "unshare", "--user", "--map-root-user", "--mount", "bash", "-ec", REGISTER_AND_RUN, qemu
    settings = {"QEMU_LD_PREFIX": sysroot, "PATH": f"{qemu.parent}:{os.environ['PATH']}"}

    def run_emulated(*command, cpu=GRAVITON_2, **variables):
        return run(*enter, *command, variables={**settings, "QEMU_CPU": cpu, **variables})

    return run_emulated


@pytest.fixture(scope="module")
def python():
    return conda_environment("python-aarch64", "--platform=linux-aarch64", "python=3.11")


@pytest.fixture(scope="module")
def site(wheel, tmp_path_factory):
    """A folder with the wheel and PyTorch installed."""
    folder = tmp_path_factory.mktemp("site")
    script = 'UV_COMPILE_BYTECODE=0 "$uv" pip install --quiet --python "$python" "$@"'
    platform = "--python-version", "3.11", "--python-platform", "aarch64-manylinux_2_28"
    # Later releases for AArch64 bring gigabytes of CUDA.
    in_scripts_shell(script, *platform, "--target", folder, wheel, "torch==2.8.*", "numpy")
    yield folder
    shutil.rmtree(folder)


def test_the_wheel_loads_where_pages_have_64_kib(wheel, tmp_path):
    assert wheel.name.endswith("-manylinux_2_28_aarch64.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    binaries = [*tmp_path.glob("horovod/*.so*"), *tmp_path.glob("*.data/scripts/horovodrun")]
    headers = run("readelf", "--wide", "--file-header", "--program-headers", *binaries)
    assert re.findall(r"Machine: +(.*)", headers) == ["AArch64"] * 5
    assert set(re.findall(r"LOAD .* (0x\w+)", headers)) == {"0x10000"}


@pytest.mark.parametrize("shares_memory", ["1", "0"], ids=["shared memory", "tcp"])
def test_two_ranks_train_as_one_process_does(emulate, python, site, shares_memory):
    job = site / "bin/horovodrun", "-np", "2", python / "bin/python3.11", "-c", TRAINING
    output = emulate(*job, PYTHONPATH=str(site), HOROVOD_SHM=shares_memory)
    assert output.count("trained on aarch64 2 True") == 2


@pytest.mark.parametrize("shares_memory", ["1", "0"], ids=["shared memory", "tcp"])
def test_every_collective_works_in_c(emulate, programs, shares_memory):
    job = programs / "horovodrun", "-np", "3", programs / "c_interface_test"
    emulate(*job, HOROVOD_SHM=shares_memory)  # It exits with 1 if a result is wrong.


def from_file(name):
    """Catch2's arguments for the cases in <name>_test.cc."""
    return "--filenames-as-tags", f"[#{name}_test]"


@pytest.mark.parametrize("layer", ["common", "net", "runtime"])
def test_the_cases_of_a_layer_pass(emulate, programs, layer):
    assert "All tests passed" in emulate(programs / f"{layer}_tests", HVD_SIM_RUNS="100")


# The sweeps over every backend, type and size are left out, since emulation is slow.
@pytest.mark.parametrize("name", ["in_place", "pipe", "rounds", "schedule", "shared_heap", "spans"])
def test_the_cases_of_the_backends_pass(emulate, programs, name):
    assert "All tests passed" in emulate(programs / "backends_tests", *from_file(name))


@pytest.mark.parametrize("cpu", [GRAVITON_2, GRAVITON_3, GRACE])
def test_the_kernels_give_the_same_bits_with_each_kind_of_vector(emulate, programs, cpu):
    output = emulate(programs / "backends_tests", *from_file("reduce"), cpu=cpu)
    assert "All tests passed" in output


def test_shared_memory_works_with_pages_of_64_kib(programs):
    # Only Debian 12's QEMU can report larger pages, and it cannot load glibc 2.28 then.
    in_scripts_shell("install_system_packages <(echo libc6-arm64-cross libgcc-s1-arm64-cross)")
    qemu = "qemu-aarch64", "-cpu", GRAVITON_2, "-p", "65536", "-L", "/usr/aarch64-linux-gnu"
    # This machine still copies 4 KiB on a write, so revoking a heap cannot work here.
    cases = "[#shared_heap_test]~*revoked*,[#in_place_test]~*failure*"
    output = run(*qemu, programs / "backends_tests", "--filenames-as-tags", cases)
    assert "All tests passed" in output
