"""The timeline: what its file holds, and when it is written."""

import collections
import json
import time

import pytest
import torch
from elastic_job import elastic_python, environment_in
from launcher_harness import HANG_GUARD, eventually, lines_of, run, started
from own_job import python, run_on_two_ranks, run_without_launcher
from perfetto_reader import read_slices

import horovod.torch as hvd


def read_rows(path, rank=0):
    """One rank's events in each row, by its name. Every span has to be closed, in time order."""
    head, *events = json.loads(path.read_bytes())
    start = head.pop("args")["start_time_since_epoch_in_micros"]
    assert head == {"name": "process_name", "ph": "M", "pid": 0}
    assert 0 <= time.time() - start / 1e6 < 24 * 3600

    names, ranks, rows = {}, {}, collections.defaultdict(list)
    for event in events:
        if event.get("name") == "process_name":
            names[event["pid"]] = event["args"]["name"]
        elif event.get("name") == "thread_name":
            ranks[event["tid"]] = int(event["args"]["name"].split()[1])
        elif "pid" not in event:
            rows[None].append(event)
        elif event["ph"] != "M" and ranks[event["tid"]] == rank:
            rows[names[event["pid"]]].append(event)
    for row in rows.values():
        times, phases = [event["ts"] for event in row], [event["ph"] for event in row]
        assert times == sorted(times)
        # Another rank may be in the next barrier when rank 0 stops the recording.
        assert phases.count("B") == phases.count("E") or (rank > 0 and len(row) == 1)
    return rows


def record(path, work, **options):
    """Gives the rows on every rank, so that none leaves the others waiting when it fails."""
    hvd.barrier()
    hvd.start_timeline(str(path), **options)
    hvd.barrier()
    work()
    hvd.barrier()
    hvd.stop_timeline()
    hvd.barrier()
    return read_rows(path)


def spans(row):
    return [event["name"] for event in row if event["ph"] == "B"]


@pytest.mark.usefixtures("on_every_backend")
def test_an_operation_is_a_negotiation_and_then_a_transfer(tmp_path):
    def work():
        hvd.allreduce(torch.ones(3, 4), name=tmp_path.name)

    row = record(tmp_path / "trace", work)[f"allreduce.{tmp_path.name}"]
    assert "".join(event["ph"] for event in row) == "B" + "X" * hvd.size() + "EBBEE"
    assert spans(row)[:2] == ["NEGOTIATE_ALLREDUCE", "ALLREDUCE"]
    assert spans(row)[2] in ("SHM_ALLREDUCE", "GLOO_ALLREDUCE")
    ready = sorted((event["name"], event["dur"]) for event in row if event["ph"] == "X")
    assert ready == [(str(rank), 0) for rank in range(hvd.size())]
    assert row[-1]["args"] == {"dtype": "float32", "shape": "[3, 4]"}
    own = read_rows(tmp_path / "trace", hvd.size() - 1)[f"allreduce.{tmp_path.name}"]
    assert spans(own) == spans(row)


@pytest.mark.usefixtures("on_two_ranks")
class TestRecording:
    def test_each_kind_and_each_member_of_a_group_has_its_row(self, tmp_path):
        def work():
            tensor = torch.ones(2)
            hvd.allgather(tensor, "x")
            hvd.broadcast(tensor, 0, "x")
            hvd.alltoall(tensor, None, "x")
            hvd.reducescatter(tensor, "x")
            hvd.allreduce(tensor, name="x", op=hvd.Adasum)
            hvd.grouped_allreduce([tensor, tensor], name="x")

        rows = record(tmp_path / "trace", work)
        assert {name: spans(row)[1] for name, row in rows.items() if ".x" in name} == {
            "allgather.x": "ALLGATHER",
            "broadcast.x": "BROADCAST",
            "alltoall.x": "ALLTOALL",
            "reducescatter.x": "REDUCESCATTER",
            "allreduce.x": "ADASUM",
            "grouped_allreduce.x_1of2": "ALLREDUCE",
            "grouped_allreduce.x_2of2": "ALLREDUCE",
        }

    def test_a_message_is_recorded_at_both_ends(self, tmp_path):
        def work():
            (hvd.recv if hvd.rank() else hvd.send)(torch.ones(5), 1 - hvd.rank(), name="x")

        sent = record(tmp_path / "trace", work)["message.x to rank 1"]
        received = read_rows(tmp_path / "trace", 1)["message.x from rank 0"]
        assert spans(sent) == ["NEGOTIATE_SEND", "SEND"]
        assert spans(received) == ["NEGOTIATE_RECV", "RECV"]
        assert sent[-1]["args"] == received[-1]["args"] == {"dtype": "float32", "shape": "[5]"}

    def test_names_may_hold_any_characters(self, tmp_path):
        names = [
            'quo"te',
            "back\\slash\\",
            "line\nend\r\t\x01\x7f",
            "\u4e2d\U0001f600\u2028",
            "{}%s]",
        ]
        rows = record(
            tmp_path / 'tr\u00e4ce "1".json',
            lambda: [hvd.allreduce(torch.ones(1), name=name) for name in names],
        )
        assert {f"allreduce.{name}" for name in names} <= rows.keys()

    def test_cycles_are_marked_on_request(self, tmp_path):
        def work():
            hvd.allreduce(torch.ones(1))

        assert None not in record(tmp_path / "plain", work)
        mark = record(tmp_path / "marked", work, mark_cycles=True)[None][0]
        assert mark == {"ph": "i", "name": "CYCLE_START", "s": "g", "ts": mark["ts"]}

    def test_a_new_path_ends_the_old_file_and_the_same_path_changes_nothing(self, tmp_path):
        for path, name in [
            ("a", "1"),
            ("a", "2"),
            ("b", "3"),
            (None, "4"),
            (None, "5"),
            ("c", "6"),
        ]:
            hvd.start_timeline(tmp_path / path) if path else hvd.stop_timeline()
            hvd.allreduce(torch.ones(1), name=name)
        hvd.stop_timeline()
        hvd.barrier()
        names = {
            path.name: [name[-1] for name in read_rows(path) if name.startswith("allreduce")]
            for path in tmp_path.iterdir()
        }
        assert names == {"a": ["1", "2"], "b": ["3"], "c": ["6"]}

    def test_the_file_can_be_read_while_it_is_recorded(self, tmp_path):
        hvd.start_timeline(tmp_path / "trace")
        hvd.allreduce(torch.ones(1), name="x")
        assert eventually(lambda: hvd.rank() or b'"dtype"' in (tmp_path / "trace").read_bytes())
        hvd.stop_timeline()


def test_the_variable_records_from_init_to_the_path_of_rank_0_and_the_file_survives_a_kill(
    tmp_path,
):
    (tmp_path / "0").write_text("stale" * 10_000)
    result = run_on_two_ranks(
        f"""
        os.environ["HOROVOD_TIMELINE"] = "{tmp_path}/" + os.environ["HOROVOD_RANK"]
        init()
        for step in range(50):
            allgather_object(step, "x")
        if rank() == 0:
            while open("{tmp_path}/0").read().count('"ALLGATHER"') < 100:
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(60)
        """,
        HOROVOD_TIMELINE_MARK_CYCLES="1",
    )
    assert result.returncode == 137, result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["0"]
    rows = read_rows(tmp_path / "0")
    assert spans(rows["allgather_object.x"]).count("ALLGATHER") == 50
    assert len(rows[None]) >= 50


@pytest.mark.parametrize("path", ["/no/such/folder/trace", "/dev/full"])
def test_a_file_that_cannot_be_written_is_only_logged(path):
    source = f"init(); barrier(); start_timeline('{path}'); print(allgather_object(rank()))"
    result = run_on_two_ranks(source, HOROVOD_TIMELINE=path)
    assert result.returncode == 0, result.stderr
    assert lines_of(result.stdout, 0) == [b"[0, 1]"]
    assert [path.encode() in line for line in result.stderr.splitlines()] == [True] * 2


def test_it_needs_init_and_is_empty_without_operations(tmp_path):
    result = run_without_launcher(
        f"""
        os.chdir("{tmp_path}")
        for call in (lambda: start_timeline("early"), stop_timeline):
            try:
                call()
            except ValueError as error:
                print(error)
        init()
        start_timeline("trace")
        stop_timeline()
        """,
        HOROVOD_TIMELINE="DYNAMIC",
    )
    assert result.stdout.count("has not been initialized") == 2, result.stderr
    assert {path.name: json.loads(path.read_text()) for path in tmp_path.iterdir()} == {"trace": []}


@pytest.mark.parametrize("is_alone", [True, False])
def test_a_new_init_goes_on_with_the_same_file(tmp_path, is_alone):
    source = "for name in 'abc': init(); allgather_object(0, name); shutdown()"
    runner = run_without_launcher if is_alone else run_on_two_ranks
    result = runner(source, HOROVOD_TIMELINE=str(tmp_path / "trace"))
    assert result.returncode == 0, result.stderr
    for rank in range(1 if is_alone else 2):
        rows = read_rows(tmp_path / "trace", rank)
        assert [spans(rows[f"allgather_object.{name}"])[1] for name in "abc"] == ["ALLGATHER"] * 3


def test_perfetto_shows_every_step_of_an_elastic_job_that_loses_rank_0(tmp_path):
    program = elastic_python("""
        @elastic
        def train(state):
            while state.step < 60:
                if state.step == 30 and rank() == 0 and is_first_time("failure"):
                    die()
                allgather_object(0, "step")
                state.step += 1
                state.commit()

        init()
        train(make_state(step=0))
    """)
    options = "-np=2", "--min-np=1", "-H", "localhost:1,127.0.0.1:1", "--timeline-filename=trace"
    result = run(*options, *program, env=environment_in(tmp_path), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    slices = read_slices(tmp_path / "trace")
    steps = collections.Counter(
        each.rank
        for each in slices
        if (each.operation, each.name) == ("allgather_object.step", "ALLGATHER")
    )
    # The survivor repeats a step if the failure has cut its commit short.
    assert steps["rank 1 on 127.0.0.1"] in (29, 30)
    assert steps["rank 0 on 127.0.0.1"] in (30, 31)
    assert [each.name for each in slices if each.rank is None] == ["INIT"]


def test_ranks_drop_events_that_the_launcher_does_not_take_and_the_file_says_so(tmp_path):
    source = f"""
        from horovod import _native
        def launcher(): return int(open("{tmp_path}/pid").read())

        init()
        os.kill(launcher(), signal.SIGSTOP)
        for _ in range(10_000):
            _native.barrier((), None, "", "x" * 500, 0)
        os.kill(launcher(), signal.SIGCONT)
    """
    wrapper = "sh", "-c", f'echo $$ >{tmp_path}/pid; exec "$@"', "-"
    options = "-np=1", f"--timeline-filename={tmp_path}/trace"
    with started(*options, *python(source), wrapper=wrapper) as launcher:
        _, errors = launcher.communicate(timeout=HANG_GUARD)
    assert (launcher.returncode, errors.count(b"so it lacks some")) == (0, 1), errors
    events = json.loads((tmp_path / "trace").read_bytes())
    kept = sum(event["ph"] in "BEX" for event in events)
    dropped = sum(each["args"]["count"] for each in events if each.get("name") == "EVENTS_DROPPED")
    assert kept + dropped == 3 * 10_000
    assert kept * 500 < 9 * 2**20  # A full buffer, and one that a last ping may have fetched.
