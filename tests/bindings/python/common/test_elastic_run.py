"""The loop of horovod.common.elastic, without a framework. Workers really die, come and go."""

import pytest
from elastic_job import elastic_python, environment_in, run_elastic, told
from launcher_harness import run

TWO_HOSTS = "localhost:1,127.0.0.1:1"


@pytest.mark.parametrize("victim", [0, 2])
def test_a_commit_that_has_returned_on_one_rank_survives_its_death(tmp_path, victim):
    program = elastic_python(f"""
        class Slow(ObjectState):
            def save(self):
                if self.step == 3 and rank() != {victim}:
                    time.sleep(0.2)
                super().save()

        @elastic
        def train(state):
            if rank() == 0:
                tell(("start", state.step))
            while state.step < 5:
                state.step += 1
                state.steps.append(state.step)
                barrier()
                state.commit()
                if state.step == 3 and rank() == {victim} and is_first_time("death"):
                    die()
            resize(state, 3)
            tell(("end", state.steps))

        init()
        train(Slow(broadcast_object, rank, step=0, steps=[]))
    """)
    reports = told(run_elastic(tmp_path, "localhost:3", program))
    assert sorted(step for kind, step in reports if kind == "start")[:2] == [0, 3]
    assert [steps for kind, steps in reports if kind == "end"] == [[1, 2, 3, 4, 5]] * 3


def test_growth_syncs_uncommitted_values_and_a_removal_ends_the_worker_quietly(tmp_path):
    program = elastic_python("""
        import subprocess

        @elastic
        def train(state):
            variables = "echo $HOROVOD_RANK $HOROVOD_SIZE $HOROVOD_LOCAL_SIZE $HOROVOD_CROSS_SIZE"
            seen = subprocess.check_output(variables, shell=True, text=True).strip()
            tell((host, seen, os.environ["HOROVOD_SIZE"] if is_old else "", state.owner, resets))
            if size() == 1 and is_old:
                state.owner = "old"
                resize(state, 2, "localhost:1,127.0.0.1:1")
            if size() == 2:
                state.owner = "old" if is_old else "new"
                resize(state, 1, "127.0.0.1:1")

        init()
        host, is_old, resets = os.environ["HOROVOD_HOSTNAME"], size() == 1, []
        state = make_state(owner="")
        state.register_reset_callbacks([lambda: resets.append(size())])
        train(state)
    """)
    result = run_elastic(tmp_path, "localhost:1", program)
    assert sorted(told(result)) == [
        ("127.0.0.1", "0 1 1 1", "", "new", [1]),
        ("127.0.0.1", "1 2 1 2", "", "old", []),
        ("localhost", "0 1 1 1", "1", "", []),
        ("localhost", "0 2 1 2", "1", "old", [2]),
    ]
    (last_words,) = [line for line in result.stderr.splitlines() if b"<stderr>:" in line]
    assert b"has been removed from elastic job" in last_words


def test_below_the_minimum_the_job_waits_and_then_goes_on_at_the_same_step(tmp_path):
    program = elastic_python("""
        import threading

        @elastic
        def train(state):
            hosts = allgather_object(os.environ["HOROVOD_HOSTNAME"])
            tell((rank(), hosts, state.step))
            if state.step == 0:
                state.step = 7
                if rank() == 0:
                    list_hosts("localhost:1")
                    threading.Timer(2.5, list_hosts, ["localhost:1,127.0.0.2:1"]).start()
            while "127.0.0.2" not in hosts:
                state.commit()
                time.sleep(0.02)

        init()
        train(make_state(step=0))
    """)
    before, after = ["localhost", "127.0.0.1"], ["localhost", "127.0.0.2"]
    assert sorted(told(run_elastic(tmp_path, TWO_HOSTS, program, least=2))) == [
        (0, before, 0),
        (0, after, 7),
        (1, before, 0),
        (1, after, 7),
    ]


@pytest.mark.parametrize("moment", ["sync", "on_reset"])
def test_a_death_during_a_recovery_is_only_another_reset(tmp_path, moment):
    program = elastic_python(f"""
        def maybe_die(moment):
            if moment == {moment!r} and size() == 3 and rank() == 0 and is_first_time("death"):
                die()

        def bcast_object(values):
            if was_reset:
                maybe_die("sync")
            return broadcast_object(values)

        @elastic
        def train(state):
            if state.step == 0:
                state.step = 1
                state.commit()
                state.step = 2
                raise HorovodInternalError("go back")
            tell(state.step)

        init()
        was_reset = []
        state = ObjectState(bcast_object, rank, step=0)
        state.register_reset_callbacks([lambda: was_reset.append(maybe_die("on_reset"))])
        train(state)
    """)
    result = run_elastic(tmp_path, "localhost:3", program)
    assert (tmp_path / "death").exists()
    assert told(result) in ([1] * 2, [1] * 3)


def test_a_reset_drops_the_sets_of_init_also_for_a_worker_that_comes_later(tmp_path):
    program = elastic_python("""
        @elastic
        def train(state):
            tell((size(), first.process_set_id, too_large.process_set_id))
            resize(state, 3, "localhost:3")
            tell((size(), add_process_set(first).process_set_id, None))

        first, too_large = ProcessSet([0]), ProcessSet([1, 2])
        init(process_sets=[first, too_large])
        train(make_state())
    """)
    result = run_elastic(tmp_path, "localhost:2", program)
    expected = [(2, 1, None)] * 2 + [(3, None, None)] * 3 + [(3, 1, None)] * 3
    assert sorted(told(result), key=repr) == sorted(expected, key=repr)
    assert b"is not registered, since the job has 2 ranks" in result.stderr


def test_init_tries_again_when_a_peer_dies_while_its_sets_are_registered(tmp_path):
    program = elastic_python("""
        from horovod.common import life_cycle

        def add_or_die(process_set):
            if process_set is second and rank() == 2 and is_first_time("death"):
                die()
            add_process_set(process_set)

        life_cycle.add_process_set = add_or_die
        first, second = ProcessSet([0]), ProcessSet([1])
        init(process_sets=[first, second])
        tell((first.process_set_id, second.process_set_id))
    """)
    assert told(run_elastic(tmp_path, "localhost:3", program, least=3)) == [(1, 2)] * 3
    assert (tmp_path / "death").exists()


@pytest.mark.parametrize("ending", ["die()", "sys.exit(0)"])
def test_a_job_that_is_not_elastic_ends_with_the_error_that_names_the_lost_rank(tmp_path, ending):
    program = elastic_python(f"""
        @elastic
        def train(state):
            state.commit()
            if rank() == 1:
                {ending}
            barrier()

        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        init()
        try:
            train(make_state())
        except HorovodInternalError as error:
            tell((type(error).__name__, str(error), error.__context__ is None))
    """)
    ((kind, message, stands_alone),) = told(run("-np", "2", *program, env=environment_in(tmp_path)))
    assert (kind, stands_alone) == ("HorovodInternalError", True)
    assert "rank 1" in message


def test_a_death_before_init_gives_an_error_of_both_kinds(tmp_path):
    program = elastic_python("""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if os.environ["HOROVOD_RANK"] == "1":
            sys.exit(0)
        try:
            init()
        except ValueError as error:
            tell((isinstance(error, HorovodInternalError), str(error)))
    """)
    ((is_internal, message),) = told(run("-np", "2", *program, env=environment_in(tmp_path)))
    assert is_internal
    assert message.startswith("Horovod initialization failed")
    assert "rank 1" in message
