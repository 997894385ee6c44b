"""horovod.run on one machine. The functions are nested, so that they travel by value."""

import contextlib
import io
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from launcher_harness import HANG_GUARD, eventually, read_until, survivors

import horovod
from horovod.common import elastic, layout, life_cycle, objects
from horovod.runner import RankError


def test_results_come_back_by_rank():
    offset = 100

    def work(factor, *, label):
        life_cycle.init()
        return label, offset + factor * layout.rank(), objects.allgather_object(layout.local_rank())

    results = horovod.run(work, (2,), {"label": "x"}, 3, hosts="localhost:2,127.0.0.1:1")
    assert results == [("x", value, [0, 1, 0]) for value in (100, 102, 104)]
    assert horovod.run is horovod.runner.run


def test_large_arguments_and_results_arrive_whole():
    data = os.urandom(20 << 20)
    assert horovod.run(lambda given: given[::-1], (data,)) == [data[::-1]]


def test_an_exception_comes_back_with_its_traceback():
    def work():
        life_cycle.init()
        if layout.rank() == 1:
            raise KeyError("no such layer")
        objects.allgather_object(0)

    with pytest.raises(
        RuntimeError, match="non-zero status\nProcess name: 1\nExit code: 1"
    ) as seen:
        horovod.run(work, num_proc=2)
    assert 'in work\n    raise KeyError("no such layer")' in str(seen.value)
    assert repr(seen.value.__cause__) == "KeyError('no such layer')"


def test_an_exception_without_a_pickle_still_has_its_text():
    def work():
        raise OSError("locked out", threading.Lock())

    with pytest.raises(RankError, match="locked out") as seen:
        horovod.run(work)
    assert seen.value.__cause__ is None


def test_a_killed_rank_is_blamed_rather_than_the_peer_that_raises():
    def work():
        life_cycle.init()
        if layout.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        objects.allgather_object(0)

    with pytest.raises(RankError, match="SIGKILL") as seen:
        horovod.run(work, num_proc=2)
    assert (seen.value.rank, seen.value.exit_code) == (1, 137)


def test_a_rank_that_exits_without_a_result_is_an_error():
    with pytest.raises(RankError, match="rank 0 exited before the function returned"):
        horovod.run(os._exit, (0,))


def make_elastic(train):
    def work():
        life_cycle.init()
        state = elastic.ObjectState(objects.broadcast_object, layout.rank, step=0)
        result = elastic.run_fn(train, lambda: (life_cycle.shutdown(), life_cycle.init()))(state)
        life_cycle.shutdown()
        return result

    return work


def test_an_elastic_job_replaces_a_worker_and_gives_results_by_final_rank():
    def train(state):
        if state.step == 0:
            state.step = 1
            state.commit()
            if layout.rank() == 0:
                raise KeyError("outlived")
            objects.allgather_object(0)
        return layout.rank(), layout.local_rank(), state.step

    results = horovod.run(make_elastic(train), num_proc=2, host_discovery_script="echo localhost:2")
    assert results == [(0, 1, 1), (1, 0, 1)]


def test_a_removed_worker_is_no_failure(tmp_path):
    hosts = tmp_path / "hosts"
    hosts.write_text("localhost\n127.0.0.1")

    def train(state):
        while layout.size() == 2:
            if layout.rank() == 0:
                hosts.with_name("draft").write_text("127.0.0.1")
                hosts.with_name("draft").replace(hosts)
            state.commit()
            time.sleep(0.05)
        return os.environ["HOROVOD_HOSTNAME"]

    options = {"min_num_proc": 1, "slots": 1, "host_discovery_script": f"cat {hosts}"}
    assert horovod.run(make_elastic(train), num_proc=2, **options) == ["127.0.0.1"]


def test_an_elastic_job_that_gives_up_says_why():
    def train(state):
        if layout.rank() == 1:
            raise KeyError("again and again")
        objects.allgather_object(0)

    options = {"min_num_proc": 2, "reset_limit": 0, "hosts": "localhost:1,127.0.0.1:1"}
    with pytest.raises(RankError, match="exceeded limit"):
        horovod.run(make_elastic(train), num_proc=2, **options)


def test_an_exception_on_every_worker_of_an_elastic_job_comes_back():
    def train(state):
        raise KeyError("no such layer")

    with pytest.raises(RankError) as seen:
        horovod.run(make_elastic(train), num_proc=2, host_discovery_script="echo localhost:2")
    assert repr(seen.value.__cause__) == "KeyError('no such layer')"


def test_it_runs_from_threads_and_leaves_nothing_behind():
    def state():
        handlers = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)]
        return handlers, threading.active_count(), os.listdir("/proc/self/fd"), dict(os.environ)

    before = state()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda n: horovod.run(abs, (-n,)), [1, 2])) == [[1], [2]]
    assert horovod.run(abs, (-3,)) == [3]
    assert eventually(lambda: state() == before)


def test_output_goes_to_the_callers_streams(tmp_path):
    def work():
        print("é")
        os.write(2, b"\xff\n")

    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        horovod.run(work, output_filename=tmp_path)
    assert (out.getvalue(), err.getvalue()) == ("[0]<stdout>:é\n", "[0]<stderr>:\\xff\n")
    assert (tmp_path / "rank.0/stdout").read_text() == out.getvalue()


def test_a_script_needs_no_guard_and_may_use_its_neighbours(tmp_path):
    (tmp_path / "neighbour.py").write_text("def answer(): return 42")
    script = tmp_path / "script.py"
    script.write_text("import horovod, neighbour; print(horovod.run(neighbour.answer, num_proc=2))")
    assert subprocess.check_output([sys.executable, script], timeout=HANG_GUARD) == b"[42, 42]\n"


def test_importing_horovod_loads_no_machinery():
    source = "import sys, horovod; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", source], text=True).split()
    assert not {"cloudpickle", "subprocess", "socket", "torch", "numpy"} & set(loaded)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_the_ranks_end_with_their_caller(ending):
    source = """if True:
        import horovod, os, signal, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        horovod.run(lambda: (print(os.getpid()), time.sleep(300)))"""
    with subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE) as caller:
        try:
            pid = int(read_until(caller.stdout.fileno(), rb":(\d+)\n")[1])
            caller.send_signal(ending)
            assert caller.wait(HANG_GUARD) == -ending
        finally:
            caller.kill()
    assert eventually(lambda: not survivors([pid]))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"hosts": "a", "hostfile": "b"}, "hosts or hostfile"),
        ({"use_gloo": True, "use_mpi": True}, "use_gloo or use_mpi"),
        ({"min_num_proc": 1, "hosts": "localhost:2"}, "2 hosts"),
        ({"host_discovery_script": "true", "hosts": "localhost:1"}, "host-discovery-script"),
        ({"host_discovery_script": "true", "cooldown_range": (0, 5)}, "cooldown"),
        ({"host_discovery_script": "true", "cooldown_range": 5}, "two integers"),
        ({"hosts": "-oX:1"}, "Invalid host input"),
        ({"num_proc": 3, "hosts": "localhost:2"}, "more processes"),
        ({"num_proc": 0}, "must be >= 1"),
    ],
)
def test_bad_arguments_raise_value_error(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        horovod.run(time.time, **arguments)


def test_an_old_name_warns_and_wins():
    with pytest.warns(DeprecationWarning, match="num_proc") as seen:
        assert horovod.run(int, num_proc=1, np=2) == [0, 0]
    assert seen[0].filename == __file__


def test_a_local_job_listens_on_loopback_only():
    def listeners(caller):
        children = [
            pid
            for task in Path(f"/proc/{caller}/task").iterdir()
            for pid in (task / "children").read_text().split()
            if "--listen-for-parent" in Path(f"/proc/{pid}/cmdline").read_text()
        ]
        own = set()
        for pid in [caller, *children]:
            for link in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    own.add(os.readlink(link))
        tables = "".join(path.read_text() for path in Path("/proc/net").glob("tcp*"))
        rows = [line.split() for line in tables.splitlines()]
        return [row[1][:-5] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]

    assert horovod.run(listeners, (os.getpid(),)) == [["0100007F"]]


def test_a_default_socket_timeout_does_not_end_a_job():
    socket.setdefaulttimeout(0.05)
    try:
        assert horovod.run(time.sleep, (0.3,)) == [None]
    finally:
        socket.setdefaulttimeout(None)


def test_the_driver_holds_one_copy_of_the_call_for_all_ranks():
    argument = bytes(16 << 20)
    tracemalloc.start()
    try:
        lengths = horovod.run(len, (argument,), num_proc=8)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert lengths == [len(argument)] * 8
    assert peak < 4 * len(argument)
