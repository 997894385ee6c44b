"""What horovodrun answers without starting a job."""

import os
import re
import shutil
import subprocess
import sys
import venv
from importlib import metadata

import gpu_double
import pytest
from launcher_harness import HANG_GUARD, HOROVODRUN, run

EXPLOSIVE = "raise SystemExit('imported')"


def test_the_version_starts_with_horovods():
    result = run("-v")
    assert result.returncode == 0
    assert re.fullmatch(rb"0\.28\.1\+roundel\.\d+\.\d+\.\d+\n", result.stdout)


def test_help_is_grouped():
    result = run("--help")
    assert result.returncode == 0
    assert b"\nProcesses and hosts:\n  -np, --num-proc N " in result.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--frobnicate", "unknown option '--frobnicate'"),
        ("-np 3 -H localhost:2", "more processes (3)"),
        ("-np 2 -H localhost:x", "Invalid host input 'localhost:x'"),
        ("-np 1 --hostfile missing", "cannot read missing: No such file or directory"),
        ("-np 1 --hostfile .", "cannot read .: Is a directory"),
        ("-np 1 --hostfile /dev/zero", "/dev/zero is larger than the limit of 16384 KiB"),
        ("-np 1 --config-file /dev/zero", "/dev/zero is larger than the limit of 256 KiB"),
        ("-np 1 --jsrun", "only inside an LSF job"),
        ("-np 1 HOROVOD_LOG_HIDE_TIME=maybe", "HOROVOD_LOG_HIDE_TIME='maybe'"),
    ],
)
def test_bad_input_exits_2_before_anything_starts(tmp_path, arguments, cause):
    result = run(*arguments.split(), "touch", "started", cwd=tmp_path)
    assert result.returncode == 2
    assert cause in result.stderr.decode()
    assert not (tmp_path / "started").exists()


def test_a_hostfile_and_a_config_file_reach_the_ranks(tmp_path):
    (tmp_path / "hosts").write_text("# two\r\nlocalhost\r\n127.0.0.1 slots=2\r\n", "utf-8-sig")
    (tmp_path / "job.yaml").write_text("params:\n  cache_capacity: 7\n  cache_capacty: 8\n")
    report = "echo $HOROVOD_HOSTNAME $HOROVOD_CACHE_CAPACITY"
    options = ["-np", "3", "-hostfile", "hosts", "--config-file", "job.yaml"]
    result = run(*options, "sh", "-c", report, cwd=tmp_path)
    assert sorted(result.stdout.decode().splitlines()) == [
        "[0]<stdout>:localhost 7",
        "[1]<stdout>:127.0.0.1 7",
        "[2]<stdout>:127.0.0.1 7",
    ]
    assert b"job.yaml:3: ignoring the unknown key 'params.cache_capacty'" in result.stderr


def test_the_python_module_is_the_launcher():
    module = [sys.executable, "-m", "horovod.runner.launch"]
    command = [*module, "-np", "1", "sh", "-c", "echo $HOROVOD_SIZE; exit 7"]
    result = subprocess.run(command, capture_output=True, timeout=HANG_GUARD, check=False)
    assert result.returncode == 7
    assert result.stdout.startswith(b"[0]<stdout>:1\n")
    assert b"Warning" not in result.stderr


def check_build(prefix, site_files, *options, nccl="/no/such", stderr=None):
    """The report of a launcher in a new environment that holds just `site_files`.

    A name may be followed by a line for its file, after a blank.
    """
    venv.create(prefix, symlinks=True)
    [site] = prefix.glob("lib/python*/site-packages")
    for name, _, line in (each.partition(" ") for each in site_files):
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(f"{EXPLOSIVE}\n{line}")
    launcher = shutil.copy(HOROVODRUN, prefix / "bin")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["PATH"] = str(prefix / "bin")  # It has no mpirun.
    environment["HOROVOD_FORCE_NCCL"] = nccl
    return subprocess.check_output(
        [launcher, "--check-build", *options],
        cwd=prefix,
        env=environment,
        stderr=stderr,
        text=True,
        timeout=HANG_GUARD,
    )


def ticked(report):
    return re.findall(r"\[X] (\w+)", report)


def test_check_build_has_horovods_layout_and_imports_nothing(tmp_path):
    ours = ["horovod/__init__.py", "horovod/torch/__init__.py", "horovod/libhvd.so.1"]
    report = check_build(tmp_path, [*ours, "torch/__init__.py", "tensorflow/__init__.py"])
    assert report.split("\n") == [
        f"Horovod v{run('-v').stdout.decode().strip()}:",
        "",
        "Available Frameworks:",
        "    [ ] TensorFlow",
        "    [X] PyTorch",
        "    [ ] MXNet",
        "",
        "Available Controllers:",
        "    [ ] MPI",
        "    [X] Gloo",
        "",
        "Available Tensor Operations:",
        "    [ ] NCCL",
        "    [ ] DDL",
        "    [ ] CCL",
        "    [ ] MPI",
        "    [X] Gloo    ",
        "",
    ]


@pytest.mark.parametrize(
    ("versions", "expected"),
    [
        ("2.8.0rc1 1.13.1+cpu 1.9.1 1.23.5", ["TensorFlow", "PyTorch", "MXNet"]),
        ("2.7.4 1.9.0 1.8.0.post0 1.23.5", ["is 2.8", "is 1.13", "only 1.9.1"]),
        ("2.20.0 2.0.0a0+git1 1.9.1 1.24.0", ["TensorFlow", "PyTorch", "below 1.24, not 1.24.0"]),
        ("1.15.5 1.12.1 2.0.0b1 1.23.5", ["is 2.8", "is 1.13", "only 1.9.1"]),
    ],
)
def test_check_build_ticks_supported_versions_and_explains_others(tmp_path, versions, expected):
    tensorflow, torch, mxnet, numpy = versions.split()
    modules = ("tensorflow", "torch", "mxnet")
    files = [
        *(f"{name}/__init__.py" for name in ("horovod", "numpy", *modules)),
        *(f"horovod/{name}/__init__.py" for name in modules),
        f"tensorflow_cpu-{tensorflow}.dist-info/METADATA",
        "tensorflow_addons-0.23.0.dist-info/METADATA",
        f"torch/version.py __version__ = '{torch}'",
        f'mxnet/libinfo.py __version__ = "{mxnet}"',
        f"numpy-{numpy}.dist-info/METADATA",
    ]
    report = check_build(tmp_path, files, stderr=subprocess.STDOUT)
    labels = ("TensorFlow", "PyTorch", "MXNet")
    assert ticked(report) == [label for label in labels if label in expected]
    for label, version, words in zip(labels, versions.split(), expected):
        reason = re.search(rf"horovodrun: {label} {re.escape(version)} at \S+; (.*)", report)
        assert reason is None if words == label else words in reason[1]


def test_check_build_is_not_fooled_by_the_working_directory(tmp_path):
    (tmp_path / "torch.py").touch()
    assert ticked(check_build(tmp_path, ["horovod/__init__.py", "horovod/torch/__init__.py"])) == []


def test_check_build_finds_the_library_of_a_plain_install(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libhvd.so.1").touch()
    assert ticked(check_build(tmp_path, ["torch/__init__.py"])) == ["Gloo", "Gloo"]


def test_check_build_finds_what_this_checkout_installs():
    report = run("--check-build", env={**os.environ, "HOROVOD_FORCE_NCCL": "/no/such"}).stdout
    assert ticked(report.decode()) == ["TensorFlow", "PyTorch", "MPI", "Gloo", "Gloo"]


def test_check_build_ticks_nccl_where_it_is_found_and_says_which(tmp_path):
    ours = ["horovod/__init__.py", "horovod/libhvd.so.1"]
    report = check_build(tmp_path / "with", ours, "--verbose", nccl=gpu_double.PATH)
    assert ticked(report) == ["Gloo", "NCCL", "Gloo"]
    assert re.search(rf"NCCL: +2\.27\.3 at {re.escape(gpu_double.PATH)}\n", report)
    report = check_build(tmp_path / "without", ours, "--verbose")
    assert ticked(report) == ["Gloo", "Gloo"]
    assert re.search(r"NCCL: +not found: /no/such", report)


def test_verbose_check_build_unticks_a_framework_that_fails_and_says_why(tmp_path):
    ours = ["horovod/__init__.py", "horovod/torch/__init__.py", "horovod/tensorflow/__init__.py"]
    report = check_build(tmp_path, [*ours, "torch/__init__.py"], "--verbose")
    assert ticked(report) == []
    assert re.search(r"PyTorch: .*/torch, but an allreduce failed: .*imported", report)
    assert re.search(r"TensorFlow: +this Python has no package tensorflow", report)
    assert re.search(r"MXNet: +this version has no module horovod.mxnet", report)


def test_verbose_check_build_runs_an_allreduce():
    # Two ranks import each framework in turn.
    command = [HOROVODRUN, "--check-build", "--verbose"]
    report = subprocess.check_output(command, text=True, timeout=5 * HANG_GUARD)
    release = re.escape(metadata.version("torch").split("+")[0])
    assert re.search(rf"PyTorch: +{release}\S* at /\S+; an allreduce on 2 ranks gave", report)
    assert re.search(r"TensorFlow: +2\.\S+ at /\S+; an allreduce on 2 ranks gave", report)
    assert report.endswith("\n\n" + run("--check-build").stdout.decode())


def installed_with(prefix, *libraries):
    """A copy of the launcher, among libraries that were installed in this order."""
    (prefix / "bin").mkdir(parents=True)
    latest = 0
    for folder in libraries:
        (prefix / folder).mkdir(parents=True, exist_ok=True)
        library = prefix / folder / "libhvd.so.1"
        while not library.exists() or library.stat().st_ctime_ns <= latest:
            library.touch()
        latest = library.stat().st_ctime_ns
    return shutil.copy(HOROVODRUN, prefix / "bin")


@pytest.mark.parametrize(
    "folders",
    [
        ["lib64"],
        ["lib/x86_64-linux-gnu"],
        ["lib", "lib/python3/dist-packages/horovod"],
        ["lib/python3.12/site-packages/horovod", "lib/python3.8/site-packages/horovod"],
        ["lib/python3.8/site-packages/horovod", "lib"],
    ],
)
def test_the_library_is_the_one_that_was_installed_last(tmp_path, folders):
    prefix = tmp_path / "my [own] *prefix"
    printed = subprocess.check_output([installed_with(prefix, *folders), "--print-library"])
    assert printed.decode() == f"{prefix / folders[-1]}/libhvd.so.1\n"


def test_a_launcher_without_a_library_says_so_and_still_launches(tmp_path):
    launcher = installed_with(tmp_path)
    result = subprocess.run([launcher, "--print-library"], capture_output=True, check=False)
    assert (result.returncode, result.stdout) == (1, b"")
    assert b"Set HOROVOD_LIBRARY" in result.stderr
    job = [launcher, "-np", "1", "sh", "-c", "echo ${HOROVOD_LIBRARY-unset}"]
    assert subprocess.check_output(job, stdin=subprocess.DEVNULL) == b"[0]<stdout>:unset\n"


@pytest.mark.parametrize("launch", [[], ["--mpi"]])
@pytest.mark.parametrize("given", ["", "/my/libhvd.so.1"])
def test_ranks_get_the_library_of_the_python_package_unless_one_is_given(launch, given):
    paths = [sys.executable, "-m", "horovod.paths", "--library"]
    expected = given.encode() + b"\n" if given else subprocess.check_output(paths)
    variables = {**os.environ, "HOROVOD_LIBRARY": given}
    result = run("-np", "1", *launch, "printenv", "HOROVOD_LIBRARY", env=variables)
    assert result.stdout.endswith(expected), result.stderr
