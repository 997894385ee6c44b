"""Late ranks, lists of ranks, and failures, in jobs that span hosts."""

import pytest
from lab import Cluster
from rank_report import answers, one_job, program

FOUR = ("horovodrun", "-np", "4", "-H", "h1:2,h2:2")
RANK_3_IS_LATE = """
    if os.environ["HOROVOD_RANK"] == "3":
        time.sleep(float(sys.argv[1]))
    try:
        init()
    except ValueError as error:
        print("caught:", error)
        open(f"{sys.argv[2]}-{os.environ['HOROVOD_RANK']}", "w")
        while not all(os.path.exists(f"{sys.argv[2]}-{rank}") for rank in range(3)):
            time.sleep(0.01)
        sys.exit(5)
    answer()
"""


def test_a_late_rank_is_waited_for_beyond_the_gloo_timeout(two_hosts):
    late = (*program(RANK_3_IS_LATE), 5, "unused")
    output = two_hosts[0].check(*FOUR, "--gloo-timeout-seconds", 4, *late)
    assert answers(output) == one_job("h1", "h1", "h2", "h2")


@pytest.mark.parametrize("way", ["flag", "variable"])
def test_a_start_timeout_gives_an_error_that_names_the_late_rank(two_hosts, way):
    options = ("--start-timeout", 4) if way == "flag" else ()
    variables = {"HOROVOD_START_TIMEOUT": "4"} if way == "variable" else {}
    late = (*program(RANK_3_IS_LATE), 1000, f"timed-out-by-{way}")
    result = two_hosts[0].run(*FOUR, *options, *late, variables=variables)
    assert result.returncode == 5
    assert result.stdout.count("timed out after 4 s waiting for rank 3 to call init") == 3


def test_a_list_of_ranks_forms_a_job_and_the_rest_are_warned(two_hosts):
    body = """
        init(comm=[3, 0, 2])
        answer()
        shutdown()
        init()
        answer("all")
    """
    result = two_hosts[0].run(*FOUR, *program(body))
    assert result.returncode == 0, result.stderr
    assert set(answers(result.stdout)) == {
        *one_job("h2", "h1", "h2"),
        *one_job("h1"),
        *one_job("h1", "h1", "h2", "h2", note="all"),
    }
    assert "rank 1 is not in the list" in result.stderr


@pytest.mark.parametrize("victim", range(4))
@pytest.mark.parametrize("way", ["os.kill(os.getpid(), 9)", "sys.exit(0)"])
def test_every_rank_hears_who_left_in_the_middle_of_training(two_hosts, victim, way):
    body = f"""
        import signal
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        init()
        for step in range(1000):
            if (step, rank()) == (5, {victim}):
                {way}
            try:
                assert sum_of_ranks(1_000_000) == 10
            except HorovodInternalError as error:
                print("step", step, error)
                break
    """
    result = two_hosts[0].run(*FOUR, "--grace-period", 60, *program(body))
    assert result.returncode == (137 if "kill" in way else 0)
    reports = [line for line in result.stdout.splitlines() if ":step " in line]
    assert len(reports) == 3
    assert all(f"rank {victim} on h{victim // 2 + 1}" in line for line in reports)
    if "exit" in way:  # What it had agreed to is finished.
        assert all(":step 5 " in line for line in reports)


def test_without_a_launcher_a_network_or_a_name_that_resolves_a_script_is_rank_0_of_1():
    with Cluster(1, wired=False, sshd=False) as cluster:
        (host,) = cluster.hosts
        host.administer("hostname nowhere")
        assert answers(host.check(*program())) == one_job("nowhere")
