"""scripts/abi-check on changed copies of hvd.h, each with a library of empty functions."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
HEADER = (ROOT / "runtime/include/hvd.h").read_text()
GROWTH = "void* notify_context;", "void* notify_context; int64_t more;"


def check(folder, record, *changes, options=(), debug="-g"):
    header = HEADER
    for old, new in changes:
        assert header.count(old) == 1
        header = header.replace(old, new)
    (folder / "hvd.h").write_text(header)
    functions = re.findall(r"^HVD_API [^;]+", header, re.MULTILINE)
    (folder / "empty.c").write_text("".join(f"{each} {{}}\n" for each in functions))
    compiler = ["cc", debug, "-shared", "-include", "hvd.h", "-o", "libhvd.so", "empty.c"]
    subprocess.run(compiler, cwd=folder, check=True)
    script = [sys.executable, ROOT / "scripts/lib/check_abi.py", "--record", record, *options]
    command = [*script, "--header", "hvd.h", "--library", "libhvd.so"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


@pytest.fixture
def record(tmp_path):
    assert check(tmp_path, tmp_path / "record", options=["--update"]).returncode == 0
    return tmp_path / "record"


@pytest.mark.parametrize(
    ("changes", "culprit"),
    [
        ([("hvd_stop_timeline(void)", "hvd_end_timeline(void)")], "hvd_stop_timeline"),
        ([("int64_t timeout_ms", "int32_t timeout_ms")], "hvd_wait"),
        ([("int32_t ndim;\n", "int32_t ndim; int32_t more;\n")], "hvd_tensor"),
        ([("  void* stream;  ", "  void* stream; void* more;")], "hvd_tensor"),
        ([("prescale, postscale;", "postscale, prescale;")], "prescale"),
        ([("is_homogeneous;", "is_homogeneous, in_the_padding;")], "hvd_layout"),
        ([GROWTH, ("uint32_t flags;", "float flags;")], "flags"),
        (
            [("(*hvd_allocator)(void* context, size_t index,", "(*hvd_allocator)(void* context,")],
            "hvd_allocator",
        ),
        ([("HVD_FLOAT32 = 11", "HVD_FLOAT32 = 15")], "HVD_FLOAT32 11"),
    ],
)
def test_a_break_fails_and_cannot_be_recorded(tmp_path, record, changes, culprit):
    before = [each.read_text() for each in sorted(record.iterdir())]
    result = check(tmp_path, record, *changes, options=["--update"])
    assert result.returncode == 1
    assert culprit in result.stderr
    assert "This breaks programs" in result.stderr
    assert [each.read_text() for each in sorted(record.iterdir())] == before


@pytest.mark.parametrize(
    "change",
    [
        GROWTH,
        ("hvd_stop_timeline(void);", "hvd_stop_timeline(void);\nHVD_API int hvd_more(void);"),
        ("HVD_PRODUCT = 5", "HVD_PRODUCT = 5, HVD_MORE = 6"),
    ],
)
def test_an_addition_passes_once_it_is_recorded_and_must_then_stay(tmp_path, record, change):
    assert "This is compatible" in check(tmp_path, record, change).stderr
    assert check(tmp_path, record, change, options=["--update"]).returncode == 0
    assert check(tmp_path, record, change).returncode == 0
    assert "This breaks programs" in check(tmp_path, record).stderr


def test_a_library_without_debug_information_does_not_pass_unseen(tmp_path, record):
    assert "no debug information for hvd_abort" in check(tmp_path, record, debug="-g0").stderr


def test_every_function_documents_memory_threads_and_errors():
    comments = re.findall(r"/\*((?:(?!\*/).)*)\*/\nHVD_API ", HEADER, re.DOTALL)
    assert len(comments) == HEADER.count("\nHVD_API ")
    for comment in comments:
        assert re.search(r"\n \* Memory: .+\n \* Threads: .+\n \* Errors: .+", comment, re.DOTALL)
