"""A capture of the link between two hosts holds neither the job's secret nor the user's tokens."""

import re
import secrets
import sys

import pytest
from exec_service import KUBECTL, PBS_TMRSH, exec_service
from lab import HOME
from lab.capture import capture
from rank_report import answers, one_job, program

TOKEN = secrets.token_hex(16)
# The token travels to the ranks in the environment, and comes back in their output.
TELLS_ALL = program("init(); answer([os.environ['HOROVOD_SECRET'], os.environ['TOKEN']])")
TWO = ("horovodrun", "-np", 2, "-H", "h1,h2")
# Without horovodrun the secret is in no variable. It would show as "PORT SECRET ADDRESS".
ADDRESS = re.compile(rb"\d [0-9a-f]{64} 10\.77\.")

# A remote shell in the manner of rsh: it sends its environment and all streams in the clear.
PLAIN_SHELL = f"""\
#!{sys.executable} -S
import json, os, socket, sys, threading
link = socket.create_connection((sys.argv[1], 5140))
link.sendall(json.dumps([sys.argv[2:], dict(os.environ)]).encode().ljust(20_000))
def pass_input():
    while data := os.read(0, 4096):
        link.sendall(data)
    link.shutdown(socket.SHUT_WR)
threading.Thread(target=pass_input, daemon=True).start()
while data := link.recv(4096):
    os.write(1, data)
"""
PLAIN_SHELL_SERVER = """
import json, socket, subprocess
server = socket.create_server(("", 5140))
print("ready", flush=True)
link = server.accept()[0]
words, variables = json.loads(link.recv(20_000, socket.MSG_WAITALL))
subprocess.run(words, env=variables, stdin=link, stdout=link)
"""


def assert_nothing_leaked(output, seen):
    secret = answers(output)[0].note[0]
    assert answers(output) == one_job("h1", "h2", note=[secret, TOKEN])
    assert b"HVD!" in seen  # The capture does see the job's connections.
    assert secret.encode() not in seen
    assert TOKEN.encode() not in seen
    assert b"HOROVOD_SECRET" not in seen


@pytest.mark.parametrize(
    "shell", [None, f"{KUBECTL} exec {{host}} --", PBS_TMRSH], ids=["ssh", "call back", "mute"]
)
def test_a_job_by_ssh_or_by_a_call_back_leaks_nothing(two_hosts, shell):
    h1, h2 = two_hosts
    options = ["--rsh", shell] if shell else []
    with exec_service(two_hosts), capture(h2) as seen:
        output = h1.check(*TWO, *options, *TELLS_ALL, variables={"TOKEN": TOKEN})
    assert_nothing_leaked(output, seen)


def test_a_remote_shell_that_sends_in_the_clear_gets_only_the_variables_named(two_hosts):
    h1, h2 = two_hosts
    h1.write("plain-shell", PLAIN_SHELL, 0o755)
    variables = {"TOKEN": TOKEN, "SITE": "is-in-the-clear", "HOROVOD_RSH_VARIABLES": "SITE"}
    with h2.started(sys.executable, "-c", PLAIN_SHELL_SERVER) as server, capture(h2) as seen:
        server.stdout.readline()
        output = h1.check(*TWO, "--rsh", f"{HOME}/plain-shell", *TELLS_ALL, variables=variables)
    assert_nothing_leaked(output, seen)
    assert b"is-in-the-clear" in seen


def test_a_job_by_srun_leaks_nothing_though_srun_itself_would(slurm_nodes):
    h1, h2 = slurm_nodes
    private = {"TOKEN": TOKEN, "SLURM_EXPORT_ENV": f"ALL,OTHER={TOKEN}"}
    with capture(h2) as seen:
        output = h1.check("salloc", "-N2", *TWO, *TELLS_ALL, variables=private)
    assert_nothing_leaked(output, seen)

    with capture(h2) as seen:
        h1.check("srun", "-w", "h2", "true", variables={"TOKEN": TOKEN})
    assert TOKEN.encode() in seen


def test_horovod_run_leaks_neither_the_call_nor_its_result(two_hosts):
    h1, h2 = two_hosts
    driver = f"""if True:
        import horovod
        print(horovod.run(lambda text: text.upper(), ("{TOKEN}",), num_proc=1, hosts="h2:1"))
    """
    with capture(h2) as seen:
        assert TOKEN.upper() in h1.check(sys.executable, "-c", driver)
    assert b"HVD!" in seen
    assert TOKEN.encode() not in seen.lower()


def test_mpich_carries_the_secret_encrypted(two_strangers):
    h1, h2 = two_strangers
    with capture(h2) as seen:
        output = h1.check("mpirun.mpich", "-hosts", "h1,h2", "-n", 2, *program())
    assert answers(output) == one_job("h1", "h2")
    values = [bytes.fromhex(it.decode()) for it in re.findall(rb"hvd-1-[\w-]+=(\w+)", seen)]
    assert len(values) >= 7  # Hydra's store is in the clear: two keys, a password, and the address.
    assert not any(map(ADDRESS.search, values))


def test_open_mpi_carries_the_secret_encrypted_also_through_a_communicator(two_strangers):
    h1, h2 = two_strangers
    mpirun = "mpirun.openmpi", "--bind-to", "none", "-H", "h1,h2:2", "-n", 3
    control = f"MPI.COMM_WORLD.bcast('{TOKEN}'[::-1])"
    for comm in "None", "MPI.COMM_WORLD":
        body = program(f"from mpi4py import MPI; {control}; init(comm={comm}); answer()")
        with capture(h2) as seen:
            assert answers(h1.check(*mpirun, *body)) == one_job("h1", "h2", "h2")
        assert TOKEN[::-1].encode() in seen
        assert not ADDRESS.search(seen)


# The ranks of a torchrun-style start. Each prints what the runtime gave it or got from it.
THROUGH_THE_STORE = """
import os, torch, torch.distributed as dist, horovod.torch as hvd
from horovod.common.exceptions import HorovodInternalError
from horovod.torch.distributed import groups

def watched(*arguments, make=groups.external_group):
    group = make(*arguments)
    def broadcast(address):
        address = group.broadcast(address)
        print("address", address.decode().strip())
        return address
    return group._replace(broadcast=broadcast)

groups.external_group = watched
rank = int(os.environ["RANK"])
store = dist.TCPStore("h1", 29500, 2, rank == 0)
store.set("control", "the store is in the clear")
for variables in [
    {},
    {"HOROVOD_RENDEZVOUS_DIR": "/tmp/not-shared"},
    {"HOROVOD_SECRET": os.environ["TOKEN"]},
]:
    os.environ.update(variables)
    try:
        dist.init_process_group("hvd", store=store, rank=rank, world_size=2)
    except HorovodInternalError as error:
        print(error)
        continue
    total = torch.tensor([rank + 1.0])
    dist.all_reduce(total)
    print("sum", total.item())
    dist.destroy_process_group()
    hvd.shutdown()
"""


def test_the_torch_distributed_backend_keeps_the_secret_out_of_pytorchs_store(two_hosts):
    h1, h2 = two_hosts
    script = sys.executable, "-c", THROUGH_THE_STORE
    with capture(h2) as seen, h2.started(*script, variables={"RANK": "1", "TOKEN": TOKEN}) as other:
        outputs = [h1.check(*script, variables={"RANK": "0", "TOKEN": TOKEN})]
        outputs.append(other.communicate()[0].decode())
    for output in outputs:
        assert output.count("sum 3.0") == 2
        assert re.search("rank 1 on h2 cannot read.*/tmp/not-shared.*HOROVOD_SECRET", output)
    secret, salt = re.findall(r"address \d+ (\w+)", outputs[1])
    assert b"the store is in the clear" in seen
    assert salt.encode() in seen
    assert secret.encode() not in seen
    assert TOKEN.encode() not in seen
    assert not list(h1.path(".horovod/rendezvous").iterdir())
    assert not list(h1.path("/tmp/not-shared").iterdir())
