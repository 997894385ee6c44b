"""The variables by which a torch.distributed script finds its job."""

import os

from launcher_harness import TWO_HOSTS, python, run
from test_launcher_start import environments

OF_AN_OUTER_JOB = {
    "RANK": "7",
    "WORLD_SIZE": "8",
    "MASTER_ADDR": "outer.invalid",
    "MASTER_PORT": "1",
    "TORCHELASTIC_RUN_ID": "outer",
    "TORCHELASTIC_USE_AGENT_STORE": "True",
}


def test_ranks_get_the_variables_of_torchrun_and_none_of_an_outer_job():
    names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE ROLE_RANK"
    ranks = environments(*TWO_HOSTS, count=3, env={**os.environ, **OF_AN_OUTER_JOB})
    assert [" ".join(rank[name] for name in names.split()) for rank in ranks] == [
        "0 3 0 2 0 2 0",
        "1 3 1 2 0 2 1",
        "2 3 0 1 1 2 2",
    ]
    ((address, port),) = {(rank["MASTER_ADDR"], rank["MASTER_PORT"]) for rank in ranks}
    assert address == "127.0.0.1"
    assert port != "1"
    assert "TORCHELASTIC_USE_AGENT_STORE" not in ranks[0]
    (run_id,) = {rank["TORCHELASTIC_RUN_ID"] for rank in ranks}
    assert run_id.startswith("horovodrun-")


def test_the_port_is_reserved_for_a_server_that_asks_for_it():
    serve = """
        import socket
        place = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        try:
            socket.socket().bind(place)
        except OSError:
            socket.create_server(place)
        else:
            raise SystemExit("the port was anybody's")
    """
    result = run("-np", "1", *python(serve))
    assert result.returncode == 0, result.stderr


def test_the_users_own_address_and_port_stay():
    chosen = {"MASTER_ADDR": "localhost", "MASTER_PORT": "29511"}
    (rank,) = environments(count=1, env={**os.environ, **chosen})
    assert chosen.items() <= rank.items()


def test_they_can_be_turned_off():
    (rank,) = environments(count=1, env={**os.environ, "HOROVOD_TORCHRUN_VARIABLES": "0"})
    assert not {"RANK", "WORLD_SIZE", "MASTER_PORT", "GROUP_RANK", "TORCHELASTIC_RUN_ID"} & set(
        rank
    )


def test_an_elastic_job_has_no_numbers_that_could_go_stale():
    check = """assert not {"RANK", "WORLD_SIZE", "LOCAL_RANK"} & set(os.environ)"""
    arguments = "-np", "2", "--min-np", "2", *TWO_HOSTS, *python(check)
    result = run(*arguments, env={**os.environ, **OF_AN_OUTER_JOB})
    assert result.returncode == 0, result.stderr
