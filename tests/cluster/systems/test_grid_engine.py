"""Jobs of Debian's Grid Engine 8.1.9."""

import itertools

import pytest
from lab import Cluster
from lab.grid_engine import grid_engine_files, start_grid_engine
from lab.host import wait_until
from rank_report import answers, one_job, source

NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def hosts():
    with Cluster(3, software=[grid_engine_files() / "usr"]) as cluster:
        start_grid_engine(cluster.hosts)
        yield cluster.hosts


def submit(host, asked, options="", body="init(); answer('SSH_CONNECTION' in os.environ)"):
    """Return the job's id, and a function that returns its output so far."""
    name = f"job{next(NUMBERS)}"
    host.write(f"{name}.py", source(body))
    host.write(
        f"{name}.sh", f"PATH=$SGE_O_PATH\nhorovodrun {options} python {name}.py\necho status $?\n"
    )
    qsub = f"qsub -terse -cwd -j y -o {name}.log {asked} {name}.sh"
    log = host.path(f"{name}.log")
    return host.check(*qsub.split()).strip(), lambda: log.read_text() if log.exists() else ""


def output_of(hosts, *job):
    _, output = submit(hosts[0], *job)
    wait_until(lambda: "status" in output(), "the job")
    wait_until(lambda: not hosts[0].check("qstat"), "its end")
    assert output().endswith("status 0\n"), output()
    return output()


def assert_one_job(output, ranks_per_host):
    """Grid Engine chooses the order of the hosts."""
    found = [answer._replace(note=None) for answer in answers(output)]
    names = [answer.host for answer in found]
    assert found == one_job(*names)
    assert [names.count(name) for name in dict.fromkeys(names)] == ranks_per_host


@pytest.mark.parametrize(
    ("asked", "options", "ranks_per_host"),
    [
        ("-pe mpi 5", "", [2, 2, 1]),
        ("-pe mpi 4", "-np 6", [3, 3]),
        ("", "", [1]),
        ("", "-np 2", [2]),
    ],
)
def test_a_job_gets_its_slots_and_needs_no_ssh(hosts, asked, options, ranks_per_host):
    output = output_of(hosts, asked, options)
    assert_one_job(output, ranks_per_host)
    assert not any(answer.note for answer in answers(output))
    assert "SSH" not in output


def test_where_qrsh_is_refused_the_job_goes_on_with_ssh_and_says_so_once(hosts):
    output = output_of(hosts, "-pe loose 6")
    assert_one_job(output, [2, 2, 2])
    assert [answer.note for answer in answers(output)] == [False] * 2 + [True] * 4
    assert output.count("Going on with SSH") == 1


def test_qdel_leaves_no_process_on_any_host(hosts):
    job, output = submit(hosts[0], "-pe mpi 6", "", "init(); answer(); time.sleep(600)")
    wait_until(lambda: len(answers(output())) == 6, "the ranks")
    hosts[0].check("qdel", job)
    wait_until(lambda: not any(host.processes() for host in hosts), "clean hosts")
    wait_until(lambda: not hosts[0].check("qstat"), "the end of the job")
