"""--output-filename."""

import os
import signal
import subprocess

import pytest
from launcher_harness import (
    HANG_GUARD,
    eventually,
    lines_of,
    python,
    read_until,
    run,
    shell,
    started,
    survivors,
)


@pytest.mark.parametrize(("count", "last"), [(1, "0"), (10, "9"), (11, "10"), (150, "149")])
def test_each_rank_has_its_files_and_the_console_gets_the_same(tmp_path, count, last):
    first = tmp_path / "logs" / f"rank.{'0' * len(last)}"
    first.mkdir(parents=True)
    (first / "stdout").write_text("from an earlier run\n" * 10)
    command = shell(r"printf 'a\n\377b'; echo c >&2")
    result = run("-np", str(count), "--output-filename", tmp_path / "logs", *command)
    assert result.returncode == 0
    assert len(list(first.parent.iterdir())) == count
    for rank in range(count):
        folder = first.parent / f"rank.{rank:0{len(last)}}"
        assert (folder / "stdout").read_bytes() == b"[%d]<stdout>:a\n[%d]<stdout>:\xffb" % (
            rank,
            rank,
        )
        assert (folder / "stderr").read_bytes() == b"[%d]<stderr>:c\n" % rank
        assert lines_of(result.stdout, rank) == [b"a", b"\xffb"]


def test_a_directory_that_cannot_be_made_stops_the_job_before_it_starts(tmp_path):
    (tmp_path / "logs").touch()
    result = run("-np", "1", "--output-filename", "logs", "touch", "started", cwd=tmp_path)
    assert result.returncode == 1
    assert b"cannot create logs/rank.0/stdout for --output-filename" in result.stderr
    assert not (tmp_path / "started").exists()


def test_a_full_disk_is_named_and_costs_only_the_exit_status(tmp_path):
    (tmp_path / "rank.0").mkdir()
    (tmp_path / "rank.0/stdout").symlink_to("/dev/full")
    result = run("-np", "1", "--output-filename", tmp_path, "seq", "100000")
    assert result.returncode == 1
    assert len(lines_of(result.stdout, 0)) == 100000
    assert result.stderr.count(b"rank.0/stdout: No space left on device") == 1


def test_a_stuck_disk_holds_the_rank_back_but_not_a_signal(tmp_path):
    flood = """
        import select
        written = 0
        while written < 200 << 20 and select.select([], [1], [], 0.3)[1]:
            written += os.write(1, b"x" * 1023 + b"\\n")
        open(sys.argv[1], "w").write(f"{os.getpid()} {written}\\n")
        time.sleep(300)
    """
    (tmp_path / "rank.0").mkdir()
    for name in ("rank.0/stdout", "news"):
        os.mkfifo(tmp_path / name)
    options = ["-np", "1", "--output-filename", tmp_path, *python(flood), tmp_path / "news"]
    unread, news = ((tmp_path / name).open("r+b", 0) for name in ("rank.0/stdout", "news"))
    with unread, news, started(*options, stdout=subprocess.DEVNULL) as launcher:
        pid, written = map(int, read_until(news.fileno(), rb"(\d+) (\d+)\n").groups())
        assert written < 16 << 20
        launcher.send_signal(signal.SIGTERM)
        assert eventually(lambda: not survivors([pid]))
        assert launcher.wait(HANG_GUARD) == 1
