"""--resume-dir under a real Slurm, on hosts that share nothing, and on a disk that is full."""

import ast
import re
import runpy
import sys

import pytest
from lab import CHECKOUT, Cluster
from lab.host import wait_until
from lab.slurm import start_slurm
from rank_report import source

TRAINING = CHECKOUT / "tests/bindings/python/torch/elastic/resumed_training.py"
COUNTING = source("""
    from horovod.common.elastic import ObjectState, run_fn
    from horovod.common.objects import broadcast_object

    def train(state):
        print("from", state.count)
        state.count += 1
        state.commit()

    init()
    run_fn(train, init)(ObjectState(broadcast_object, rank, count=0, padding=bytes(600_000)))
""")


@pytest.fixture
def h1():
    """The login node of a Slurm with four nodes."""
    with Cluster(4, sshd=False) as cluster:
        start_slurm(cluster.hosts)
        yield cluster.hosts[0]


def test_the_manuals_job_is_requeued_three_times_and_ends_as_one_process_would(h1):
    variables = {"SHARDED": "1", "LOADERS": "1", "WAITS": "1", "OMP_NUM_THREADS": "1"}
    h1.write("stop", "2")
    reading = "import os; os.environ['STOP'] = open('stop').read()\n"
    h1.write("train.py", reading + TRAINING.read_text())
    script = CHECKOUT / "docs/guides/jobs/train.slurm"
    job = h1.check("sbatch", "--parsable", "--gpus-per-node=1", script, variables=variables).strip()
    log = h1.path(f"train-{job}.log")

    def state():
        return h1.check("squeue", "-h", f"--jobs={job}", "--states=all", "--format=%T").strip()

    def await_stop(count):
        wait_until(lambda: log.exists() and log.read_text().count("stopping") == count, "a stop")

    for count, (nodes, stop) in enumerate([(3, "5"), (4, "9"), (1, "")], start=1):
        await_stop(count)
        h1.administer(f"scontrol requeuehold {job}")
        wait_until(lambda: state() == "PENDING", "the requeue")
        h1.write("stop", stop)
        # Slurm refuses to start a job in the second in which it has revoked its credential.
        h1.administer(f"""
            scontrol update JobId={job} NumNodes={nodes}-{nodes} \
                NumCPUs={32 * nodes} NumTasks={nodes}
            sleep 1
            scontrol release {job}
            scontrol update JobId={job} StartTime=now
        """)
    wait_until(lambda: state() in ("COMPLETED", "FAILED"), "the end")
    text = log.read_text()
    assert state() == "COMPLETED", text
    assert re.findall(r"Wrote .*-of-(\d)", text)[0] == "2"
    assert re.findall(r"Resuming from .*-of-(\d)", text) == ["2", "3", "4"]
    # The script itself checks that it has used each sample once in each epoch.
    *starts, weights = map(ast.literal_eval, re.findall(r":told (.*)", text))
    assert starts == [0, 2, 5, 9]
    assert weights == pytest.approx(runpy.run_path(str(TRAINING))["in_one_process"](), abs=1e-9)


def test_a_folder_that_the_hosts_do_not_share_is_refused(two_strangers):
    command = "horovodrun", "-np", 2, "-H", "h1,h2", "--resume-dir=resume", sys.executable, "-c"
    result = two_strangers[0].run(*command, COUNTING)
    assert (result.returncode, result.stdout.count("from")) == (1, 0)
    assert re.search("cannot use .*/resume on rank 1: .*Every host must share it", result.stderr)


@pytest.fixture
def small_disk():
    with Cluster(1, sshd=False) as cluster:
        (host,) = cluster.hosts
        host.administer("mkdir /tmp/disk; mount -t tmpfs -o size=1500k,mode=777 tmpfs /tmp/disk")
        yield host


def count_on(host, **options):
    host.administer("rm -f /tmp/disk/run-0/finished")
    command = "horovodrun", "-np", 1, "--resume-dir=/tmp/disk", sys.executable, "-c", COUNTING
    return host.run(*command, **options)


def test_a_full_disk_keeps_the_last_good_commit_and_says_so(small_disk):
    # There is room for two commits, and that is all it takes.
    assert [count_on(small_disk).stdout.split()[-1] for _ in range(3)] == ["0", "1", "2"]
    small_disk.check("sh", "-c", "rm -r $(ls -d /tmp/disk/run-0/commit-* | sort -V | head -1)")
    small_disk.run("dd", "if=/dev/zero", "of=/tmp/disk/filler")
    full = count_on(small_disk)
    assert (full.returncode, full.stdout.split()[-1]) == (0, "3")
    assert re.search("WARNING: Cannot write .*No space left on device", full.stderr)
    small_disk.check("rm", "/tmp/disk/filler")
    assert [count_on(small_disk).stdout.split()[-1] for _ in range(2)] == ["3", "4"]


def test_another_users_commit_is_not_loaded(small_disk):
    count_on(small_disk, other_user=True)
    small_disk.administer("chmod -R a+rwX /tmp/disk")
    result = count_on(small_disk)
    assert (result.returncode, result.stdout.count("from")) == (1, 0)
    assert "belongs to another user" in result.stderr
