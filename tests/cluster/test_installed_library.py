"""The manual's C and C++ programs, built outside the tree against an install, on two hosts."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from doc_snippets import snippets
from lab import HOME, Cluster

ROOT = Path(__file__).parents[2]
PREFIX = f"{HOME}/prefix"
C, CPP = snippets("guides/c.md", "c"), snippets("guides/cpp.md", "cpp")
C_PRELUDE = C[0][: C[0].index("int main")]
INSTALL, C_BY_PKG_CONFIG, C_BY_PYTHON = snippets("guides/c.md", "sh")
(CPP_BY_PKG_CONFIG,) = snippets("guides/cpp.md", "sh")
BY_CMAKE = "cmake -S . -B build {} && cmake --build build && cp build/main ."
FROM_PREFIX = BY_CMAKE.format('-DCMAKE_PREFIX_PATH="$PREFIX"')
FROM_PYTHON = BY_CMAKE.format('-Dhvd_DIR="$(python -m horovod.paths --cmake-dir)"')
PYTHONS_PKG_CONFIG = C_BY_PKG_CONFIG.replace(
    "$PREFIX/lib/pkgconfig", "$(python -m horovod.paths --pkgconfig-dir)"
)
C_OUTPUT = "3 ranks, whose numbers add up to 3"
CPP_OUTPUT = "3 ranks, weight 1, gradient 2"


def install_into(work):
    for name in ("python", "python3"):
        (work / name).write_text("#!/bin/sh\necho 'the build ran Python' >&2; exit 1")
        (work / name).chmod(0o755)
    # With the compiler of the main build, ccache has every object already.
    compiler = re.search(
        "CXX_COMPILER:.*=(.*)", (ROOT / "build/release/CMakeCache.txt").read_text()
    )
    variables = {
        "PREFIX": str(work / "prefix"),
        "PATH": f"{work}:/usr/bin:/bin",
        "CXX": compiler[1],
    }
    owner = ROOT.stat().st_uid  # These tests run as root, but the build folder stays the user's.
    os.chown(work, owner, -1)
    command = ["bash", "-euc", INSTALL]
    subprocess.run(command, cwd=ROOT, env={**os.environ, **variables}, user=owner, check=True)


@pytest.fixture(scope="module")
def head():
    """The first of two hosts, whose user has an install that was made elsewhere."""
    with Cluster(2) as cluster:
        host = cluster.hosts[0]
        with tempfile.TemporaryDirectory() as work:
            install_into(Path(work))
            shutil.copytree(Path(work, "prefix"), host.path("prefix"), symlinks=True)
        yield host


def build(host, name, source, commands):
    """Builds in a new folder, with every warning as an error, and returns the program."""
    folder = host.check("mktemp", "--directory", f"--tmpdir={HOME}").strip()
    host.write(f"{folder}/{name}", source)
    (project,) = snippets("guides/c.md" if name.endswith(".c") else "guides/cpp.md", "cmake")
    host.write(f"{folder}/CMakeLists.txt", project)
    strict = "-Wall -Wextra -Wshadow -pedantic -Werror"
    script = f'cc() {{ command cc {strict} "$@"; }}; c++() {{ command c++ {strict} "$@"; }}\n'
    host.check("bash", "-euc", script + commands, cwd=folder, variables={"PREFIX": PREFIX})
    return f"{folder}/main"


def run(host, program, *options, launcher=f"{PREFIX}/bin/horovodrun"):
    """What each rank has printed."""
    output = host.check(launcher, "-np", 3, "-H", "h1:2,h2:1", *options, program)
    return re.findall("<stdout>:(.*)", "\n".join(sorted(output.splitlines())))


@pytest.mark.parametrize(
    ("name", "source", "commands", "expected"),
    [
        ("main.c", C[0], C_BY_PKG_CONFIG, [C_OUTPUT] * 3),
        ("main.c", C[0], FROM_PREFIX, [C_OUTPUT] * 3),
        ("main.c", C_PRELUDE + C[1], C_BY_PKG_CONFIG, ["<0><10><20>"] * 3),
        ("main.c", C_PRELUDE + C[2], C_BY_PKG_CONFIG, ["100 steps"] * 3),
        ("main.cc", CPP[0], CPP_BY_PKG_CONFIG, [CPP_OUTPUT] * 3),
        ("main.cc", CPP[0], FROM_PREFIX, [CPP_OUTPUT] * 3),
        ("main.cc", CPP[1], CPP_BY_PKG_CONFIG, ["1 3 48"]),
    ],
    ids=["c", "c-cmake", "c-allgather", "c-elastic", "cpp", "cpp-cmake", "cpp-operations"],
)
def test_a_program_builds_against_the_install_and_runs(head, name, source, commands, expected):
    assert (len(C), len(CPP)) == (3, 2)
    program = build(head, name, source, commands)
    assert run(head, program) == expected
    assert f"libhvd.so.1 => {PREFIX}/lib/" in head.check("ldd", program)


@pytest.mark.parametrize(
    "commands", [C_BY_PYTHON, FROM_PYTHON, PYTHONS_PKG_CONFIG], ids=["flags", "cmake", "pkg-config"]
)
def test_a_program_builds_against_the_python_package(head, commands):
    program = build(head, "main.c", C[0], commands)
    assert run(head, program, launcher="horovodrun") == [C_OUTPUT] * 3
    assert f"libhvd.so.1 => {sys.prefix}/" in head.check("ldd", program)


def test_the_elastic_program_outlives_a_rank(head):
    # A replacement on h2 may or may not join in time, so it dies too.
    death = "if (*step >= 40 && getenv(\"HOROVOD_HOSTNAME\")[1] == '2') abort(); /* A step"
    program = build(head, "main.c", C_PRELUDE + C[2].replace("/* A step", death), C_BY_PKG_CONFIG)
    assert run(head, program, "--min-np", 2) == ["100 steps"] * 2
    assert head.run(f"{PREFIX}/bin/horovodrun", "-np", 2, "-H", "h1,h2", program).returncode == 134


def test_the_install_holds_the_product_and_nothing_else(head):
    files = head.check("find", "-not", "-type", "d", "-not", "-path", "./share/*", cwd=PREFIX)
    version = head.check("horovodrun", "--version").strip().partition("+roundel.")[2]
    assert sorted(files.split()) == [
        "./bin/horovodrun",
        "./include/hvd.h",
        "./include/hvd.hpp",
        "./lib/cmake/hvd/hvd-config-version.cmake",
        "./lib/cmake/hvd/hvd-config.cmake",
        "./lib/cmake/hvd/hvd-targets-release.cmake",
        "./lib/cmake/hvd/hvd-targets.cmake",
        "./lib/libhvd.so",
        "./lib/libhvd.so.1",
        f"./lib/libhvd.so.1.{version}",
        "./lib/pkgconfig/hvd.pc",
    ]
    assert head.path("prefix/share/hvd/julia/Horovod/src/Horovod.jl").is_file()


def test_every_rank_is_told_where_the_library_is(head):
    head.write("tell", "#!/bin/sh\necho $HOROVOD_LIBRARY", 0o755)
    assert run(head, "./tell") == [f"{PREFIX}/lib/libhvd.so.1"] * 3
