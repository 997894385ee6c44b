"""horovodrun --mpi and horovod.run, across hosts that share no directory."""

import json
import shutil

import pytest
from lab import HOME, USER
from rank_report import answers, one_job, program


@pytest.fixture(params=["openmpi", "mpich"])
def with_mpirun(request, two_strangers):
    """The variables with which `mpirun` is that MPI's."""
    h1 = two_strangers[0]
    folder = f"{HOME}/{request.param}"
    h1.check("mkdir", "-p", folder)
    real = shutil.which(f"mpirun.{request.param}")
    h1.write(f"{folder}/mpirun", f'#!/bin/bash\nexec {real} "$@"\n', 0o755)
    return {"PATH": f"{folder}:{h1.command()['env']['PATH']}"}


def test_mpirun_forms_one_job_despite_stale_variables(two_strangers, with_mpirun):
    stale = {"HOROVOD_RANK": "0", "HOROVOD_SIZE": "1", "HOROVOD_GLOO_RENDEZVOUS_ADDR": "127.0.0.1"}
    words = ["a b", "$HOME;*", "it's"]
    names = ["INHERITED", "ASSIGNED", "HOROVOD_CACHE_CAPACITY", "BASH_FUNC_module%%"]
    body = f"init(); answer([*map(os.environ.get, {names}), *sys.argv[1:]])"
    line = f"horovodrun --mpi -np 3 -H {USER}@h1:1,{USER}@h2:4 -p 22 --cache-capacity 7 ASSIGNED=2"
    variables = {**with_mpirun, **stale, "INHERITED": "x 'y'", names[-1]: "() {  :\n}"}
    output = two_strangers[0].check(*line.split(), *program(body), *words, variables=variables)
    assert answers(output) == one_job(
        "h1", "h2", "h2", note=["x 'y'", "2", "7", "() {  :\n}", *words]
    )


def test_the_ssh_port_reaches_mpirun(two_strangers, with_mpirun):
    h1 = two_strangers[0]
    h1.write("ssh", '#!/bin/sh\necho "$@" >~/ssh.log\nexec /usr/bin/ssh "$@"\n', 0o755)
    h1.check("sh", "-c", "mkdir -p spy; mv ssh spy; rm -f ssh.log")
    spy = f"{HOME}/spy"
    variables = {"PATH": f"{spy}:{with_mpirun['PATH']}", "HYDRA_LAUNCHER_EXEC": f"{spy}/ssh"}
    h1.check(
        *["horovodrun", "--mpi", "-np", "1", "-H", "h2", "-p", "22", "true"], variables=variables
    )
    assert "-p 22 " in h1.path("ssh.log").read_text()


def test_a_remote_shell_and_a_binding_reach_mpirun(two_strangers, with_mpirun):
    h1 = two_strangers[0]
    for host in two_strangers:  # Open MPI's daemons start each other, so all look for it.
        host.write("reach", '#!/bin/sh\ntouch ~/reached\nexec ssh "$@"\n', 0o755)
    h1.check("rm", "-f", "reached")
    line = f"horovodrun --mpi -np 1 -H h2 --rsh {HOME}/reach --bind-to core sh -c"
    output = h1.check(*line.split(), "echo $(hostname) $(nproc)", variables=with_mpirun)
    assert h1.path("reached").exists()
    host, threads = output.replace(":", " ").split()[-2:]
    assert host == "h2"
    assert int(threads) <= int(h1.check("sh", "-c", "lscpu -p=core | grep -cx 0"))


def test_mpirun_keeps_the_output_and_gives_the_exit_status(two_strangers, with_mpirun):
    h1 = two_strangers[0]
    h1.check("rm", "-rf", "logs")
    line = "horovodrun --mpi -np 1 --output-filename logs sh -c"
    # The rank waits for its line, since Open MPI 5 can exit before it has written the last one.
    script = "echo kept; for _ in $(seq 200); do grep -qrs kept logs && exit 7; sleep 0.1; done"
    assert h1.run(*line.split(), script, variables=with_mpirun).returncode == 7
    assert any("kept" in path.read_text() for path in h1.path("logs").rglob("*stdout"))


CALLER = """
import glob, json, os, socket, sys, horovod
from horovod.common import layout, life_cycle, objects

def read(path):
    try:
        return open(path, errors="replace").read()
    except OSError:
        return ""

def work(fails):
    life_cycle.init()
    if fails and layout.rank() == 1:
        raise ZeroDivisionError(socket.gethostname())
    secret = read("/proc/self/environ").split("HOROVOD_RUN_SECRET=")[1][:64]
    is_shown = any(secret in read(path) for path in glob.glob("/proc/[0-9]*/cmdline"))
    return [socket.gethostname(), objects.allgather_object(layout.rank()), is_shown]

options = dict(num_proc=2, hosts="h1,h2", use_mpi=sys.argv[1] == "mpi")
results = horovod.run(work, (False,), **options)
try:
    horovod.run(work, (True,), **options)
except RuntimeError as error:
    print("\\n" + json.dumps([results, repr(error.__cause__)]))
"""
EXPECTED = [[["h1", [0, 1], False], ["h2", [0, 1], False]], "ZeroDivisionError('h2')"]


def test_a_function_runs_across_hosts(two_strangers):
    output = two_strangers[0].check("python", "-c", CALLER, "gloo")
    assert json.loads(output.splitlines()[-1]) == EXPECTED


def test_a_function_runs_across_hosts_under_mpirun(two_strangers, with_mpirun):
    output = two_strangers[0].check("python", "-c", CALLER, "mpi", variables=with_mpirun)
    assert json.loads(output.splitlines()[-1]) == EXPECTED
