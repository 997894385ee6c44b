"""Ranks in the real Apptainer, without root, from a SIF file of the CPU image."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from lab import HOME, Cluster
from lab.host import HANG_GUARD, wait_until
from lab.images import image_archives, image_inputs
from lab.software import cached, conda_environment
from launcher_harness import hear
from rank_report import answers, one_job, source

HOSTS = ("h1", "h1", "h2", "h2")


def path_with_apptainer():
    folder = conda_environment("apptainer", "apptainer=1.4.5") / "bin"
    return f"{Path(sys.executable).parent}:/usr/bin:/usr/sbin:{folder}"


def convert_image(folder):
    folder.mkdir()
    archive = f"docker-archive:{image_archives()}/roundel.tar"
    build = ["apptainer", "build", "--disable-cache", "--mksquashfs-args=-comp lz4"]
    variables = {"PATH": path_with_apptainer(), "HOME": folder, "APPTAINER_TMPDIR": folder}
    command = ["unshare", "--net", *build, "image.sif", archive]
    subprocess.run(command, cwd=folder, env=variables, check=True)


@pytest.fixture(scope="module")
def hosts():
    image = cached("image-sif", image_inputs(), convert_image) / "image.sif"
    with Cluster(2) as cluster:
        cluster.hosts[0].check("ln", "-s", image, "image.sif")
        for host in cluster.hosts:
            # Apptainer mounts the image with FUSE. On a real host, udev opens its device to users.
            host.administer("mknod -m 666 /run/fuse c 10 229; mount --bind /run/fuse /dev/fuse")
        yield cluster.hosts


def launch(hosts, *words, options=(), own_options=(), ranks=2, **variables):
    """The arguments for `subprocess` that start a job with this many ranks on each host."""
    horovodrun = ["horovodrun", "-np", 2 * ranks, "-H", f"h1:{ranks},h2:{ranks}", *own_options]
    command = [*horovodrun, "apptainer", "exec", *options, "image.sif", *words]
    return hosts[0].command(*command, variables={"PATH": path_with_apptainer(), **variables})


def run(*arguments, **options):
    how = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    return subprocess.run(
        **launch(*arguments, **options), **how, timeout=10 * HANG_GUARD, check=False
    )


def await_clean_hosts(hosts):
    wait_until(lambda: not any(host.processes() for host in hosts), "clean hosts")


def test_it_trains_a_model_with_the_manuals_options(hosts):
    example = "/horovod/examples/tensorflow2/tensorflow2_mnist.py"
    result = run(hosts, "python", example, options=["--nv"], ranks=1)
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"held-out images: ([\d.]+)%", result.stdout)[1]) > 90
    await_clean_hosts(hosts)


@pytest.mark.parametrize("options", [[], ["--contain", "--pid", "--ipc"]], ids=["plain", "apart"])
def test_the_images_ranks_form_one_job_even_with_processes_and_files_of_their_own(hosts, options):
    program = source(f"init(); answer([sys.prefix, os.path.lexists('{HOME}/image.sif')])")
    result = run(hosts, "python", "-c", program, options=options)
    note = ["/horovod/venv", not options]
    assert answers(result.stdout) == one_job(*HOSTS, note=note), result.stderr
    assert result.returncode == 0


@pytest.mark.parametrize("option", ["--cleanenv", "--containall", "--compat"])
def test_a_clean_environment_keeps_what_the_job_needs_and_nothing_else(hosts, option):
    names = ["HOROVOD_CYCLE_TIME", "WORLD_SIZE", "PRIVATE", "HOROVOD_NOTE"]
    program = source(f"init(); answer([os.environ.get(name) for name in {names}])")
    variables = {"HOROVOD_CYCLE_TIME": "2", "PRIVATE": "1", "HOROVOD_NOTE": "$(echo evaluated)"}
    result = run(hosts, "python", "-c", program, options=[option], **variables)
    assert answers(result.stdout) == one_job(*HOSTS, note=["2", "4", None, None]), result.stderr
    assert "HOROVOD_" not in result.stderr  # Apptainer has nothing to say about them.


def test_behind_a_wrapper_a_clean_environment_is_an_error_and_never_n_jobs(hosts):
    wrapper = ["sh", "-c", 'apptainer exec --cleanenv image.sif python -c "$0"', source()]
    variables = {"PATH": path_with_apptainer()}
    result = hosts[0].run("horovodrun", "-np", 2, *wrapper, variables=variables)
    assert (result.returncode, answers(result.stdout)) == (1, [])
    assert "keep its HOROVOD_ variables" in result.stderr


def test_without_the_hosts_network_the_job_fails_and_names_the_address(hosts):
    options = ["--net", "--network=none"]
    result = run(hosts, "python", "-c", source(), options=options, HOROVOD_GLOO_TIMEOUT_SECONDS="5")
    assert (result.returncode, answers(result.stdout)) == (1, [])
    assert re.search("10.77.0.1.*Network is unreachable", result.stderr)


@pytest.mark.parametrize("options", [[], ["--cleanenv"]], ids=["plain", "clean"])
def test_mpi4py_finds_the_jobs_world(hosts, options):
    program = "from mpi4py import MPI; print('sum', MPI.COMM_WORLD.allreduce(1))"
    result = run(hosts, "python", "-c", program, options=options)
    assert result.stdout.count("sum 4\n") == 4, result.stderr


def test_a_failed_rank_is_named_and_ends_the_other_containers(hosts):
    result = run(hosts, "sh", "-c", "[ $HOROVOD_RANK = 2 ] || exec sleep inf; exit 7")
    assert result.returncode == 7
    assert result.stderr.splitlines()[-1] == "horovodrun: rank 2 on h2 exited with status 7"
    await_clean_hosts(hosts)


@pytest.mark.parametrize("options", [[], ["--pid"]], ids=["plain", "pid"])
def test_after_sigterm_a_rank_can_still_read_its_image_and_save(hosts, options):
    """Apptainer passes the signal on too, so a rank may get it more than once."""
    program = source("""
        import signal
        signals = []
        signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
        print("ready")
        while not signals: time.sleep(0.01)
        time.sleep(1)
        import numpy
        print("saved")
    """)
    command = launch(
        hosts, "python", "-c", program, options=options, own_options=["--grace-period", 60]
    )
    with subprocess.Popen(
        **command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, bufsize=0
    ) as job:
        hear(job, 4)
        os.kill(hosts[0].pid_of(job), signal.SIGTERM)
        output = job.stdout.read().decode()
    assert output.count("saved\n") == 4, output
    await_clean_hosts(hosts)
