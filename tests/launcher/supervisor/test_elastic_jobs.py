"""The launcher's side of elastic jobs, on this machine: discovery scripts, and limits."""

import json

import pytest
from elastic_job import elastic_python, environment_in, told
from launcher_harness import eventually, hear, last_line, read_until, run, started, survivors

# Commits until a file appears.
STEADY = elastic_python("""
    @elastic
    def train(state):
        tell((size(), os.environ["HOROVOD_HOSTNAME"], local_rank()))
        while not broadcast_object(os.path.exists(os.environ["JOB_FOLDER"] + "/end")):
            state.commit()
            time.sleep(0.01)

    init()
    train(make_state())
""")


def script_in(folder, text):
    draft = folder / "draft.sh"
    draft.write_text(text)
    draft.replace(folder / "discover.sh")
    return f"--host-discovery-script=sh {folder}/discover.sh"


def test_hosts_are_used_in_their_order_up_to_the_maximum(tmp_path):
    (tmp_path / "end").touch()
    discovery = script_in(tmp_path, r"printf '127.0.0.1\r\n\nlocalhost:3\n127.0.0.1\n'")
    options = "-np=1", "--slots-per-host=2", "--max-np=3", discovery
    result = run(*options, f"--output-filename={tmp_path}", *STEADY, env=environment_in(tmp_path))
    assert result.returncode == 0
    assert sorted(told(result)) == [(3, "127.0.0.1", 0), (3, "127.0.0.1", 1), (3, "localhost", 0)]
    assert "localhost" in (tmp_path / "rank.2" / "stdout").read_text()
    assert "ranks 0-1" in run("--dry-run", *options, "true").stdout.decode()


def test_a_script_that_fails_hangs_or_prints_rubbish_ends_no_healthy_job(tmp_path):
    options = "-np=2", "--start-timeout=3", script_in(tmp_path, "echo localhost:2")
    with started(*options, *STEADY, env=environment_in(tmp_path)) as launcher:
        hear(launcher, 2)
        for text, words in [
            ("echo quota exceeded >&2; exit 3", b"exited with status 3: quota exceeded"),
            ("echo localhost:1; echo 502 Bad Gateway", b"its output:2: unexpected 'Bad'"),
            ("yes localhost", b"more than the limit of 4 MiB"),
            (f"echo $$ >>{tmp_path}/pids; exec sleep 300", b"did not end within 3 s"),
        ]:
            script_in(tmp_path, text)
            assert words in read_until(launcher.stderr.fileno(), rb"WARNING: (.*)\n")[1]
        assert eventually(lambda: len((tmp_path / "pids").read_text().split()) == 2)
        (tmp_path / "end").touch()
        output, errors = launcher.communicate(timeout=60)
    assert (launcher.returncode, output, errors) == (0, b"", b"")
    assert eventually(lambda: not survivors((tmp_path / "pids").read_text().split()))


def test_a_script_that_fails_at_its_first_call_ends_the_job():
    result = run("-np=1", "--host-discovery-script=./no-such-script", "true")
    assert result.returncode == 1
    assert "discovery script failed: it exited with status 127" in last_line(result.stderr)


def test_too_few_slots_end_in_a_timeout():
    result = run("-np=3", "--elastic-timeout=1", "--host-discovery-script=echo localhost:2", "true")
    assert result.returncode == 1
    assert "Timed out waiting 1 s for 3 slots: the usable hosts have 2" in last_line(result.stderr)


@pytest.mark.parametrize(("limit", "status"), [(1, 137), (2, 0)])
def test_a_crash_and_its_replacement_count_as_one_reset(tmp_path, limit, status):
    program = elastic_python("""
        @elastic
        def train(state):
            while state.step < 2:
                barrier()
                resize(state, 2)
                state.step += 1
                state.commit()
                if rank() == 1:
                    die()
            resize(state, 2)
            barrier()

        init()
        train(make_state(step=0))
    """)
    options = "-np=2", "--min-np=1", f"--reset-limit={limit}"
    discovery = "--host-discovery-script=echo localhost:2"
    result = run(*options, discovery, *program, env=environment_in(tmp_path))
    assert result.returncode == status, result.stderr.decode()
    assert ("exceeded limit 1" in last_line(result.stderr)) == (status != 0)


def test_a_program_that_never_works_is_tried_three_times():
    discovery = "--host-discovery-script=echo localhost:1"
    result = run("-np=1", discovery, "sh", "-c", "echo tried; exit 9")
    assert (result.returncode, result.stdout.count(b"tried")) == (9, 3)
    assert result.stderr.decode().splitlines()[-2:] == [
        "horovodrun: rank 0 on localhost exited with status 9",
        "horovodrun: every host is blacklisted",
    ]


def test_a_host_whose_workers_keep_failing_is_left_out(tmp_path):
    (tmp_path / "end").touch()
    broken = "sh", "-c", '[ $HOROVOD_HOSTNAME = localhost ] && exit 9; exec "$@"', "sh"
    options = "-np=3", "--min-np=2", "-H", "localhost:1,127.0.0.1:2"
    result = run(*options, *broken, *STEADY, env=environment_in(tmp_path))
    assert result.returncode == 0
    assert "three times with no commit between; localhost is blacklisted" in result.stderr.decode()
    assert sorted(told(result)) == [(2, "127.0.0.1", 0), (2, "127.0.0.1", 1)]


def test_the_status_shows_the_ranks_as_they_are_now(tmp_path):
    options = "-np=2", "--min-np=1", script_in(tmp_path, "echo localhost; echo 127.0.0.1")
    with started(*options, *STEADY, env=environment_in(tmp_path)) as launcher:
        hear(launcher, 2)
        script_in(tmp_path, "echo 127.0.0.1")

        def ranks():
            (job,) = json.loads(run("--status", "--json", f"--pid={launcher.pid}").stdout)["jobs"]
            return [(rank["rank"], rank["tag"], rank["host"]) for rank in job["ranks"]]

        assert eventually(lambda: ranks() == [(0, 1, "127.0.0.1")])
