"""--resume-dir, in real jobs without a framework."""

import json
import os
import re
import shutil
import signal

import pytest
from elastic_job import elastic_python, environment_in, told
from launcher_harness import HANG_GUARD, eventually, read_until, run, started

# It counts to STEPS. At the step STOP, every rank runs the statement ACTION.
COUNTING = """
    @elastic
    def train(state):
        if rank() == 0:
            tell(len(state.seen))
        while len(state.seen) < int(os.environ.get("STEPS", 6)):
            if str(len(state.seen)) == os.environ.get("STOP"):
                exec(os.environ["ACTION"])
            state.seen.append(len(state.seen))
            state.commit()
        assert state.seen == list(range(len(state.seen)))

    def hang():
        state.seen.append("not committed")
        barrier()
        print("hanging", flush=True)
        time.sleep(1000)

    def await_write():
        import glob
        number = len(state.seen) + 1
        while not glob.glob(f"{os.environ['HOROVOD_RESUME_DIR']}/*/commit-{number}-*/part-0.json"):
            time.sleep(0.01)

    init()
    state = make_state(seen=[], padding=bytes(int(os.environ.get("BYTES", 0))))
    train(state)
"""


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "a folder's $name"


def words(folder, *more, source=COUNTING, ranks=2):
    return f"-np={ranks}", f"--resume-dir={folder}", *more, *elastic_python(source)


def job(folder, *more, trains_on=True, **options):
    if trains_on:
        (folder / "run-0/finished").unlink(missing_ok=True)
    return run(*words(folder, *more, **options), env=environment_in(folder.parent))


def succeed(folder, *more, **options):
    result = job(folder, *more, **options)
    assert result.returncode == 0, result.stderr.decode()
    return result


def hanging(folder, stop, *more, **options):
    arguments = words(folder, *more, f"STOP={stop}", "ACTION=hang()", **options)
    return started(*arguments, env=environment_in(folder.parent))


def commits(folder):
    """The oldest first."""
    return sorted(folder.glob("run-0/commit-*"), key=lambda path: int(path.name.split("-")[1]))


def contents(folder):
    return {path: path.read_bytes() for path in folder.glob("run-*/*/*")}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_writes_the_last_commit_and_another_size_resumes_from_it(folder, number):
    with hanging(folder, 4) as launcher:
        read_until(launcher.stdout.fileno(), b"hanging")
        launcher.send_signal(number)
        errors = launcher.communicate(timeout=HANG_GUARD)[1].decode()
    assert "Starting from the beginning" in errors
    assert f"Wrote {commits(folder)[-1]}" in errors
    assert f"ended the job on signal {number.value}" in errors.splitlines()[-1]
    result = succeed(folder, ranks=3)
    assert told(result) == [4]
    assert f"Resuming from {folder}" in result.stderr.decode()


def test_a_function_that_has_returned_is_not_called_again_unless_the_user_says_so(folder):
    assert told(succeed(folder)) == [0]
    again = succeed(folder, trains_on=False)
    assert told(again) == []
    assert f"To train on, remove {folder}/run-0/finished" in again.stderr.decode()
    assert told(succeed(folder, "STEPS=8")) == [6]


@pytest.mark.parametrize("action", ["1 / 0", "rank() and die()"])
def test_an_error_or_a_lost_rank_writes_the_last_commit(folder, action):
    assert job(folder, "STOP=3", f"ACTION={action}").returncode != 0
    assert told(succeed(folder)) == [3]


def test_a_kill_finds_what_was_written_in_the_background(folder):
    source = COUNTING.replace("state.commit()", "state.commit(); await_write(); time.sleep(0.05)")
    job(folder, "--resume-interval=0", "STOP=5", "ACTION=barrier(); die()", source=source)
    assert len(commits(folder)) == 2
    assert told(succeed(folder)) == [5]


def test_between_the_first_commit_and_the_interval_nothing_is_written(folder):
    action = "state.seen[1:] = []; await_write(); rank() or die(); time.sleep(1000)"
    job(folder, "STOP=5", f"ACTION={action}")
    assert told(succeed(folder)) == [1]


def test_the_scripts_own_handler_runs_after_the_write(folder):
    handler = "lambda *_: (print('found', len(os.listdir(RUN)), flush=True), os._exit(0))"
    source = COUNTING.replace(
        "    init()",
        f"    RUN = os.environ['HOROVOD_RESUME_DIR'] + '/run-0'\n"
        f"    signal.signal(signal.SIGTERM, {handler})\n    init()",
    )
    with hanging(folder, 4, source=source, ranks=1) as launcher:
        read_until(launcher.stdout.fileno(), b"hanging")
        launcher.terminate()
        assert b"found 2" in launcher.communicate(timeout=HANG_GUARD)[0]
    assert told(succeed(folder)) == [4]


def test_a_forked_child_dies_of_sigterm_as_usual(folder):
    action = (
        "import multiprocessing as m; child = m.get_context('fork').Process(target=time.sleep, "
        "args=[1000]); child.start(); time.sleep(0.1); child.terminate(); child.join(); "
        "assert child.exitcode == -15"
    )
    succeed(folder, "STOP=3", f"ACTION={action}")


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "does not have its checksum": lambda commit: flip_a_bit(commit / "state.pickle"),
    "has 3 bytes instead of": lambda commit: os.truncate(commit / "state.pickle", 3),
    "state.pickle is missing": lambda commit: (commit / "state.pickle").unlink(),
    "part-0.json is not a manifest": lambda commit: (commit / "part-0.json").write_text("{"),
    "was not written to its end": lambda commit: (commit / "part-0.json").unlink(),
}


@pytest.mark.parametrize("finding", DAMAGE)
def test_a_damaged_commit_is_named_and_the_one_before_is_used(folder, finding):
    succeed(folder)
    DAMAGE[finding](commits(folder)[-1])
    result = succeed(folder)
    assert told(result) == [1]
    assert re.search(f"WARNING: .*commit-8-.*{finding}", result.stderr.decode())
    assert told(succeed(folder)) == [6]


def test_if_every_commit_is_damaged_the_job_refuses_to_start_over(folder):
    succeed(folder)
    for commit in commits(folder):
        flip_a_bit(commit / "state.pickle")
    before, result = contents(folder), job(folder)
    assert (result.returncode, told(result), contents(folder)) == (1, [], before)
    assert b"every commit is damaged" in result.stderr


def test_a_newer_format_is_refused_and_kept(folder):
    succeed(folder)
    manifest = commits(folder)[-1] / "part-0.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 2}))
    before, result = contents(folder), job(folder)
    assert (result.returncode, contents(folder)) == (1, before)
    assert b"version 2 of the format" in result.stderr


def test_a_state_with_other_values_is_refused(folder):
    succeed(folder)
    before, result = contents(folder), job(folder, source=COUNTING.replace("padding=", "other="))
    assert (result.returncode, contents(folder)) == (1, before)
    assert b"has the names ['padding', 'seen'], but this one has ['other', 'seen']" in result.stderr


def test_a_second_job_is_refused_until_the_first_has_ended_in_any_way(folder):
    with hanging(folder, 4) as first:
        read_until(first.stdout.fileno(), b"hanging")
        assert eventually(lambda: list(folder.glob("run-0/*/part-0.json")))
        second = job(folder)
        assert second.returncode == 2
        assert f"another job is using the --resume-dir {folder}: process {first.pid} on" in str(
            second.stderr, "utf-8"
        )
        first.kill()
    assert told(succeed(folder)) == [1]


def test_without_locks_the_first_job_stops_when_a_second_takes_the_folder(folder):
    action = f"rank() or open({str(folder / 'lock')!r}, 'w').write('another job')"
    result = job(folder, "--resume-interval=0", "STEPS=10000000", "STOP=3", f"ACTION={action}")
    assert result.returncode == 1
    assert b"Another job has taken over" in result.stderr


def test_a_folder_that_cannot_be_made_is_refused_before_any_rank_starts(tmp_path):
    (tmp_path / "file").touch()
    result = job(tmp_path / "file" / "folder", trains_on=False)
    assert (result.returncode, result.stdout) == (2, b"")
    assert b"cannot use the --resume-dir" in result.stderr


def test_each_call_of_a_function_resumes_from_its_own_commits(folder):
    source = """
        @elastic
        def add_up(state, phase):
            while state.count < 3:
                if f"{phase} {state.count}" == os.environ.get("STOP"):
                    sys.exit(3)
                state.count, state.total = state.count + 1, state.total + 10**phase
                state.commit()
                rank() or tell(state.total)
            return state.total

        init()
        total = 0
        for phase in range(3):
            total = add_up(make_state(count=0, total=total), phase)
    """
    assert told(job(folder, "STOP=1 2", source=source)) == [1, 2, 3, 13, 23]
    assert told(succeed(folder, source=source, trains_on=False)) == [33, 133, 233, 333]


OWN_STATE = """
    from horovod.common.elastic import State

    class Counter(State):
        count = kept = 0
        def save(self): self.kept = self.count
        def restore(self): self.count = self.kept
        def sync(self): self.count = self.kept = broadcast_object(self.count)
        {}

    @elastic
    def train(state):
        tell(state.count)
        state.count += 5
        state.commit()
        state.count += 1

    init()
    train(Counter(broadcast_object, rank))
"""


def test_a_state_of_the_scripts_own_class_says_where_its_snapshot_is(folder):
    refused = job(folder, source=OWN_STATE.format(""))
    assert b"Define export_snapshot and import_snapshot" in refused.stderr
    half = job(folder, source=OWN_STATE.format("def export_snapshot(self): return self.kept"))
    assert b"Define export_snapshot and import_snapshot" in half.stderr
    source = OWN_STATE.format(
        "def export_snapshot(self): return self.kept\n"
        "        def import_snapshot(self, exported): self.kept = exported"
    )
    assert [told(succeed(folder, source=source)) for _ in range(2)] == [[0, 0], [6, 6]]


def test_an_elastic_job_goes_on_writing_after_rank_0_has_died(folder):
    elastic = "--min-np=1", "--host-discovery-script=echo localhost:2"
    action = "ACTION=rank() == 0 and is_first_time('death') and die()"
    assert told(succeed(folder, *elastic, "STOP=3", action))[:2] == [0, 3]
    assert told(succeed(folder, *elastic)) == [6]


def test_a_moved_folder_works(folder):
    succeed(folder)
    assert told(succeed(shutil.move(folder, folder.with_name("moved")))) == [6]


def test_a_full_disk_costs_neither_the_job_nor_the_last_good_commit(folder):
    """A limit on the size of files fails a write as a full disk does. The cluster has real ones."""
    succeed(folder, "BYTES=100000", "STEPS=3")
    (folder / "run-0/finished").unlink()
    command = words(folder, "--resume-interval=0")
    with started(*command, wrapper=["prlimit", "--fsize=50000"], env=environment_in(folder)) as it:
        errors = it.communicate(timeout=HANG_GUARD)[1].decode()
    assert it.returncode == 0, errors
    assert re.search("WARNING: Cannot write .*File too large", errors)
    assert told(succeed(folder)) == [3]


def test_a_worker_that_has_just_joined_writes_its_part(folder):
    source = """
        from horovod.common.resume import Export

        class Sharded(ObjectState):
            def _export(self, is_root):
                return Export(super()._export(is_root).writers, is_sharded=True)

        @elastic
        def train(state):
            while state.count < 3:
                state.count += 1
                state.commit()
            resize(state, 2, "localhost:2")

        init()
        train(Sharded(broadcast_object, rank, count=0))
    """
    hosts = folder.with_name("hosts")
    hosts.write_text("localhost:1")
    succeed(folder, "--min-np=1", f"--host-discovery-script=cat {hosts}", source=source, ranks=1)
    assert sorted(path.name for path in commits(folder)[-1].glob("part-*")) == [
        "part-0.json",
        "part-1.json",
    ]


def test_a_script_without_an_elastic_state_is_told_that_nothing_was_kept(folder):
    assert b"--resume-dir had no effect" in succeed(folder, source="init()").stderr
    assert b"had no effect" not in succeed(folder).stderr


def test_a_write_may_take_longer_than_the_usual_grace_period(folder):
    slow = """
    import threading

    class Slow:
        def __reduce__(self):
            time.sleep(6 if os.path.exists(FLAG) and threading.current_thread().daemon else 0)
            return Slow, ()

    FLAG = os.environ["JOB_FOLDER"] + "/slow"
    init()
    state = make_state(seen=[], padding=Slow())
"""
    source = COUNTING[: COUNTING.index("    init()")] + slow + "    train(state)"
    with hanging(folder, 4, source=source) as launcher:
        read_until(launcher.stdout.fileno(), b"hanging")
        assert eventually(lambda: list(folder.glob("run-0/*/part-0.json")))
        folder.with_name("slow").touch()
        launcher.terminate()
        launcher.communicate(timeout=HANG_GUARD)
    assert told(succeed(folder, "STEPS=4", source=source)) == [4]


def test_a_function_that_is_called_for_each_epoch_runs_each_once_and_returns_its_result(folder):
    source = """
        import argparse

        @elastic
        def one_epoch(state):
            state.log.epochs += 1
            state.commit()
            tell("trains")
            state.log.checks += 1
            return state.log, state.log.epochs

        init()
        state = make_state(log=argparse.Namespace(epochs=0, checks=0))
        for epoch in range(3):
            log, result = one_epoch(state)
            assert log is state.log
            tell((result, log.checks))
            if str(epoch) == os.environ.get("STOP"):
                sys.exit(3)
    """
    job(folder, "STOP=1", source=source, ranks=1)
    result = succeed(folder, source=source, ranks=1, trains_on=False)
    assert told(result) == [(1, 1), (2, 2), "trains", (3, 3)]
    assert [len(list(folder.glob(f"run-{call}/commit-*"))) for call in range(2)] == [1, 1]


def test_a_rank_that_is_stuck_in_native_code_still_writes(folder):
    # No signal interrupts this wait for a lock that the thread holds itself.
    stuck = (
        "import ctypes; c = ctypes.CDLL(None); m = ctypes.create_string_buffer(64); "
        "c.pthread_mutex_lock(m); print('hanging', flush=True); c.pthread_mutex_lock(m)"
    )
    arguments = words(folder, "STOP=4", f"ACTION={stuck}", ranks=1)
    with started(*arguments, env=environment_in(folder)) as launcher:
        read_until(launcher.stdout.fileno(), b"hanging")
        launcher.terminate()
        assert eventually(lambda: list(folder.glob("run-0/commit-5-*/part-0.json")))
    assert told(succeed(folder)) == [4]


def test_commits_without_their_manifests_are_kept(folder):
    succeed(folder)
    for manifest in folder.glob("run-0/*/part-0.json"):
        manifest.unlink()
    result = succeed(folder)
    assert (told(result), result.stderr.count(b"was not written to its end")) == ([0], 2)
    assert len(list(folder.glob("run-0/damaged-*/state.pickle"))) == 2


@pytest.mark.parametrize(
    ("options", "refusal"),
    [
        (["--resume-interval=5"], b"--resume-interval goes with --resume-dir"),
        (["--mpi", "--resume-dir=x"], b"--resume-dir does not work with --mpi"),
    ],
)
def test_options_that_would_keep_nothing_are_refused(options, refusal):
    result = run("-np=1", *options, "true")
    assert (result.returncode, refusal in result.stderr) == (2, True)
