"""What horovodrun answers without starting a job."""

import os
import re
import shutil
import subprocess
import venv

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
        # An address that is reserved for documentation. It is compared, never contacted.
        ("-np 2 -H localhost:1,203.0.113.77:1", "'203.0.113.77': it is another machine"),
        ("-np 1 HOROVOD_LOG_HIDE_TIME=maybe", "HOROVOD_LOG_HIDE_TIME='maybe'"),
    ],
)
def test_bad_input_exits_2_before_anything_starts(tmp_path, arguments, cause):
    result = run(*arguments.split(), "touch", "started", cwd=tmp_path)
    assert result.returncode == 2
    assert cause in result.stderr.decode()
    assert not (tmp_path / "started").exists()


def check_build(prefix, site_files):
    """The report of a launcher in a new environment that holds just `site_files`."""
    venv.create(prefix, symlinks=True)
    [site] = prefix.glob("lib/python*/site-packages")
    for name in site_files:
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(EXPLOSIVE)
    launcher = shutil.copy(HOROVODRUN, prefix / "bin")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.check_output(
        [launcher, "--check-build"], cwd=prefix, env=environment, text=True, timeout=HANG_GUARD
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


def test_check_build_is_not_fooled_by_the_working_directory(tmp_path):
    (tmp_path / "torch.py").touch()
    assert ticked(check_build(tmp_path, ["horovod/__init__.py", "horovod/torch/__init__.py"])) == []


def test_check_build_finds_the_library_of_a_plain_install(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libhvd.so.1").touch()
    assert ticked(check_build(tmp_path, ["torch/__init__.py"])) == ["Gloo", "Gloo"]


def test_check_build_finds_what_this_checkout_installs():
    assert ticked(run("--check-build").stdout.decode()) == ["PyTorch", "Gloo", "Gloo"]
