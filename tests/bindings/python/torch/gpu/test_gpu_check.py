"""scripts/gpu-check: its rehearsal on simulated GPUs, and its runner on parts that misbehave."""

import argparse
import math
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from launcher_harness import CHECKOUT, HANG_GUARD, HOROVODRUN, eventually, survivors
from own_job import clean_environment, python_path

from gpu_check import logs, machine, plan, rank
from gpu_check.__main__ import conclude, name_gpus
from gpu_check.runner import Job, Outcome, Part, Runner

REHEARSAL_HANG_GUARD = 1800
needs_simulated_gpus = pytest.mark.skipif(
    not (torch.version.cuda or "").startswith("13."), reason="needs PyTorch for CUDA 13"
)
# Parts without PyTorch, whose jobs start in an instant.
SAMPLES = """\
import atexit, os, signal, subprocess, sys, time
from gpu_check import marks
from horovod.common.life_cycle import init
from horovod.common.waiting import barrier

IS_LAST = os.environ["HOROVOD_RANK"] == "1"

def good(): barrier()
def other(): print("the other part has run")
def left_out(): raise marks.LeftOutError("it is too old")
def crash(): os.kill(os.getpid(), signal.SIGKILL) if IS_LAST else barrier()
def bad_exit(): atexit.register(os._exit, 3)

def wrong():
    assert not IS_LAST, "2 is not 3"
    barrier()

def slow():
    if IS_LAST:
        marks.write(marks.NOTE, "it took 2 ms")
        marks.write(marks.MISSED, "that is too long")

def spawn():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    daemon = subprocess.Popen(["sleep", "1000"], start_new_session=True)
    print("processes", os.getpid(), daemon.pid)

def hang(): time.sleep(1000)

def fatal():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        crash()
    except RuntimeError:
        pass
"""


def rehearse(*arguments, program=(sys.executable, "-m", "gpu_check"), **variables):
    """Returns the output, and the names of the parts that have passed."""
    result = subprocess.run(
        [*program, "--rehearse", *arguments],
        env=clean_environment(**{"PYTHONPATH": python_path(CHECKOUT / "tests"), **variables}),
        capture_output=True,
        text=True,
        timeout=REHEARSAL_HANG_GUARD,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout, set(re.findall(r"^(\S+) .* s  passed$", result.stdout, re.MULTILINE))


@needs_simulated_gpus
def test_the_short_rehearsal_passes_and_its_logs_hold_no_secret(tmp_path):
    output, passed = rehearse("--short", "--logs", tmp_path, NCCL_LICENSE_KEY="hunter2")
    assert {"conformance", "training", "stream-order", "kill", "mnist", "host-time"} <= passed
    assert "(meaningless in a rehearsal)" in output
    files = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert sorted(files) == ["jobs-1.log", "machine.txt", "summary.txt"]
    assert files["summary.txt"] == output
    assert "NCCL_DEBUG=INFO" in files["machine.txt"]
    assert torch.__version__ in files["machine.txt"]
    assert not any("hunter2" in text for text in files.values())


@needs_simulated_gpus
@pytest.mark.slow
@pytest.mark.parametrize("gpus", [1, 8])
def test_every_part_passes_in_a_rehearsal(tmp_path, gpus):
    _, passed = rehearse(f"--gpus={gpus}", "--logs", tmp_path)
    assert passed == set(plan.PARTS)


@needs_simulated_gpus
@pytest.mark.slow
def test_the_bundle_serves_in_a_copy_that_has_lost_its_file_modes(tmp_path):
    subprocess.run([CHECKOUT / "scripts/gpu-bundle"], check=True)
    for folder in "build/gpu-bundle", "examples", "scripts", "tests":
        shutil.copytree(CHECKOUT / folder, tmp_path / folder, copy_function=shutil.copyfile)
    # This environment has the packages of .venv, but not its editable install of Roundel.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    output, passed = rehearse(
        *("mnist", "--logs", tmp_path / "logs"),
        program=("bash", tmp_path / "scripts/gpu-check"),
        PATH=f"{tmp_path / 'bare/bin'}:/usr/bin:/bin",
        PYTHONPATH=str(Path(torch.__file__).parents[1]),
    )
    assert "Roundel from the bundle" in output
    assert passed == {"mnist"}


def test_it_fails_without_a_gpu(tmp_path):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    result = subprocess.run(
        [CHECKOUT / "scripts/gpu-check", "--logs", "here"],
        cwd=tmp_path,
        env=clean_environment(PATH=path, CUDA_VISIBLE_DEVICES=""),
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 1
    assert "no PyTorch that sees a GPU, so nothing was checked" in result.stdout
    assert "Traceback" in (tmp_path / "here/machine.txt").read_text()


def sample(name, seconds=HANG_GUARD, **options):
    return Part(name, f"samples.{name}", seconds, **options)


def job_of(*parts, start="init", **fields):
    parts = tuple(sample(each) if isinstance(each, str) else each for each in parts)
    return Job("a job", 2, sample(start), parts, **fields)


@pytest.fixture
def runner(tmp_path):
    (tmp_path / "samples.py").write_text(SAMPLES)
    environment = clean_environment(PYTHONPATH=python_path(tmp_path, CHECKOUT / "tests"))
    return Runner(HOROVODRUN, environment, tmp_path, logs.Logs(tmp_path / "logs"), math.inf)


def run(runner, *jobs):
    runner.run(jobs)
    return [f"{each.part} {each.verdict} {each.reason}".strip() for each in runner.outcomes]


def read_log(folder):
    path = folder / "logs/jobs-1.log"
    return path.read_text() if path.exists() else ""


def spawned_in(log):
    return [int(pid) for pids in re.findall(r"processes (\d+) (\d+)", log) for pid in pids]


def test_each_part_gets_its_own_verdict_and_a_failure_does_not_stop_the_rest(runner, tmp_path):
    verdicts = run(runner, job_of("good", "wrong", "left_out", "slow", "crash", "other"))
    assert verdicts[:4] == [
        "good passed",
        "wrong FAILED AssertionError: 2 is not 3",
        "left_out left out it is too old",
        "slow goal MISSED that is too long",
    ]
    assert re.match("crash FAILED .* killed by signal 9", verdicts[4])
    assert verdicts[5:] == ["other passed"]
    assert runner.outcomes[3].notes == ("it took 2 ms",)
    log = read_log(tmp_path)
    assert log.count(f"$ {HOROVODRUN} -np=2") == 3
    assert "Traceback" in log
    assert log.count("the other part has run") == 2


def test_a_hang_is_examined_leaves_no_process_and_lets_other_jobs_go_first(runner, tmp_path):
    verdicts = run(runner, job_of("spawn", sample("hang", 1), "good"), job_of("other"))
    assert verdicts == [
        "spawn passed",
        "hang FAILED it did not end within 1 s",
        "other passed",
        "good passed",
    ]
    log = read_log(tmp_path)
    assert re.search(r"--status --stacks.*LAST OPERATION.*rank\.py.*thread \d+", log, re.DOTALL)
    assert len(spawned_in(log)) == 4
    assert survivors(spawned_in(log)) == []


def test_the_budget_cuts_a_part_short_and_leaves_the_rest_unrun(runner):
    def use_up_budget(outcome):
        Runner.record(runner, outcome)
        runner.deadline = 0

    runner.record = use_up_budget
    assert run(runner, job_of("good", "hang", "other"), job_of("slow", is_optional=True)) == [
        "good passed",
        "hang NOT RUN the budget ran out before it ended",
        "slow left out the budget is used up",
        "other NOT RUN the budget is used up",
    ]


def test_a_job_that_cannot_start_is_not_tried_again(runner):
    assert run(runner, job_of("good", "other", start="missing"))[1:] == [
        "good FAILED the job did not start",
        "other FAILED the job did not start",
    ]


def test_a_job_must_end_well_and_take_the_intended_route(runner):
    job = job_of("other", "bad_exit", expects=("through NCCL",), forbids=("the other part",))
    *_, ending, route = run(runner, job)
    assert ending.startswith("exit FAILED the job ended with status 3")
    assert route == "route FAILED the output has 'the other part'; the output lacks 'through NCCL'"


@pytest.mark.parametrize(
    ("name", "phrase", "verdict"),
    [
        ("fatal", "killed by signal 9", "passed"),
        ("fatal", "stalled", "FAILED the output lacks 'stalled'"),
        ("crash", "killed by signal 9", "FAILED HorovodInternalError"),
        ("other", "has run", "FAILED the job ended with status 0"),
    ],
)
def test_a_fatal_part_must_end_the_job_in_the_expected_way(runner, name, phrase, verdict):
    (line,) = run(runner, job_of(sample(name, is_fatal=True, expects=(phrase,))))
    assert line.startswith(f"{name} {verdict}")


def test_a_kill_from_outside_loses_no_output_and_leaves_no_process(runner, tmp_path):
    program = f"""
from pathlib import Path
from gpu_check.logs import Logs
from gpu_check.runner import Job, Part, Runner
import os
runner = Runner({HOROVODRUN!r}, os.environ, ".", Logs(Path("logs")), float("inf"))
runner.run([{job_of("spawn", "hang")!r}])
"""
    command = [sys.executable, "-c", program]
    with subprocess.Popen(command, cwd=tmp_path, env=runner.environment) as check:
        has_logged = eventually(lambda: len(spawned_in(read_log(tmp_path))) == 4)
        check.send_signal(signal.SIGKILL)
    assert has_logged
    assert eventually(lambda: not survivors(spawned_in(read_log(tmp_path))))


@pytest.mark.parametrize(
    ("verdict", "status"), [("goal MISSED", 0), ("left out", 0), ("FAILED", 1), ("NOT RUN", 1)]
)
def test_the_exit_status_says_whether_all_is_correct(runner, verdict, status):
    outcomes = [Outcome("one", "a job", "passed"), Outcome("two", "a job", verdict)]
    assert conclude(outcomes, runner.logs, 5) == status
    assert f"1 passed, 1 {verdict}" in runner.logs.summary.read_text()


def test_a_flood_of_output_keeps_its_ends_in_a_few_small_files(tmp_path):
    written = logs.Logs(tmp_path)
    for job in range(9):
        with written.section(f"job {job}"):
            for _ in range(100):
                written.write("x" * 100_000)
            written.write(f"the end of {job}")
    sizes = [path.stat().st_size for path in tmp_path.iterdir()]
    assert len(sizes) <= 6
    assert max(sizes) <= 16 << 20
    assert sum(sizes) <= 62 << 20
    text = "".join(path.read_text() for path in sorted(tmp_path.iterdir()))
    assert all(f"job {job}\n" in text and f"the end of {job}\n" in text for job in range(6))


def test_only_relevant_variables_are_recorded():
    variables = {"HOME": "/home/me", "HOROVOD_SECRET": "1234", "NCCL_ALGO": "Ring"}
    assert machine.describe_variables(variables) == "HOROVOD_SECRET=(withheld)\nNCCL_ALGO=Ring"


@pytest.mark.parametrize(
    ("visible", "count", "expected"),
    [(None, 8, ["0", "1"]), ("6,GPU-ab,2", 3, ["6", "GPU-ab"]), ("5,-1,2", 1, ["5", "5"])],
)
def test_two_hosts_get_their_own_gpus_of_the_visible_ones(monkeypatch, visible, count, expected):
    jobs = plan.list_jobs(name_gpus({"CUDA_VISIBLE_DEVICES": visible}, count))
    (job,) = (each for each in jobs if plan.TWO_HOSTS in each.launcher_words)
    gpus = job.rank_options[-1].partition("--gpus=")[2]
    for index, gpu in enumerate(expected):
        monkeypatch.setattr(os, "environ", {"HOROVOD_RANK": str(index)})
        rank.take_place(argparse.Namespace(as_own_host=True, gpus=gpus))
        assert os.environ["CUDA_VISIBLE_DEVICES"] == gpu


@pytest.mark.parametrize("count", [1, 2, 8, 16])
def test_every_machine_runs_every_part_and_nothing_follows_a_fatal_one(count):
    jobs = plan.list_jobs(name_gpus({}, count))
    assert {part.name for job in jobs for part in job.parts} == set(plan.PARTS)
    assert not any(part.is_fatal for job in jobs for part in job.parts[:-1])
