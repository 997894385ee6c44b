"""What a PyTorch script sees when its GPU is full, a kernel hangs, or a peer dies in a step."""

import json
import re
import textwrap

import simulated_cuda
import torch
from gpu_double import HERE
from launcher_harness import HANG_GUARD, read_until, run, started
from marks import needs_simulated_cuda
from own_job import clean_environment, python

pytestmark = needs_simulated_cuda
PRELUDE = """\
import torch
import horovod.torch as hvd
from gpu_double import double

hvd.init()
torch.cuda.set_device(rank())
"""


def job(source, *options, **variables):
    """Returns the arguments of horovodrun for two ranks, and their environment."""
    environment = clean_environment(**simulated_cuda.environment(), **variables)
    environment["PYTHONPATH"] += ":" + str(HERE)
    return ("-np", "2", *options, *python(PRELUDE + textwrap.dedent(source))), environment


def test_operations_get_their_memory_from_a_cache_that_holds_all():
    arguments, environment = job(
        """
        def own(elements):
            return torch.full((elements,), 1.0 + rank(), device="cuda")

        # One tensor keeps the whole segment from going back to the driver.
        whole = torch.empty(torch.cuda.mem_get_info()[0], dtype=torch.uint8, device="cuda")
        del whole
        kept = own(300_000)
        assert torch.cuda.mem_get_info()[0] == 0

        sums = hvd.grouped_allreduce([own(300_000), own(300_000)], op=hvd.Sum)
        assert all(each.cpu().eq(3).all() for each in sums)
        for each in hvd.grouped_allgather([own(300_000), own(300_000)]):
            assert each.cpu().sum() == 900_000
        assert hvd.alltoall(own(600_000)).cpu().sum() == 900_000
        hvd.send(kept, 1 - rank())
        assert hvd.recv(kept, 1 - rank()).cpu().eq(2 - rank()).all()

        del sums, each
        hvd.shutdown()
        while torch.cuda.memory_allocated() > 2**21:  # The scratch memory comes back.
            time.sleep(0.01)
        hvd.init()
        hvd.allgather(torch.empty(40 << 20, dtype=torch.uint8, device="cuda"))
        """,
        SIMULATED_GPU_MEMORY_MIB="64",
    )
    result = run(*arguments, env=environment, text=True)
    assert "cannot allocate the result of unnamed operation 1" in result.stderr, result.stderr
    assert "Tried to allocate 80.00 MiB" in result.stderr


def test_a_step_that_was_aborted_raises_before_it_changes_a_weight(tmp_path):
    arguments, environment = job(
        f"""
        weight = torch.nn.Parameter(torch.zeros(3, device="cuda"))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1))
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

        try:
            for step in range(3):
                optimizer.zero_grad()
                double.set_option(b"kernels_hang", step == 2)
                (weight * (1 + 2 * rank())).sum().backward()
                barrier()  # Backward returns although NCCL hangs.
                if (step, rank()) == (2, 1):
                    time.sleep(0.2)
                    os.kill(os.getpid(), signal.SIGKILL)
                optimizer.step()
                if rank() == 0:
                    torch.save(weight.cpu(), "{tmp_path}/regular")
        finally:
            torch.save(weight.cpu(), "{tmp_path}/emergency")
        """,
        "--grace-period=30",
    )
    result = run(*arguments, env=environment, text=True)
    assert re.search("HorovodInternalError: rank 1 .*killed", result.stderr), result.stderr
    for name in "regular", "emergency":
        assert torch.load(tmp_path / name).tolist() == [-4, -4, -4]


def test_gradients_that_a_shutdown_has_left_unconfirmed_are_not_applied():
    arguments, environment = job(
        """
        weight = torch.nn.Parameter(torch.zeros(1, device="cuda"))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1))
        for drops_them in False, True:
            weight.sum().backward()
            hvd.shutdown()
            hvd.init()
            if drops_them:
                weight.grad = None
                (weight * (1 + 2 * rank())).sum().backward()
            try:
                optimizer.step()
            except hvd.HorovodInternalError as error:
                print(error)
            print(weight.tolist())
        """
    )
    result = run(*arguments, env=environment, text=True)
    lines = re.findall(r"^\[0\]<stdout>:(.*)", result.stdout, re.MULTILINE)
    assert lines[1:] == ["[0.0]", "[-2.0]"], result.stdout + result.stderr
    assert "shut down since backward" in lines[0]


def test_a_hung_kernel_shows_in_the_status_and_the_report_and_ends_the_job():
    arguments, environment = job(
        """
        tensor = torch.ones(3, device="cuda")
        hvd.allreduce(tensor)
        double.set_option(b"kernels_hang", 1)
        hvd.allreduce(tensor, name="loss")
        """,
        "--stall-check-warning-time-seconds=1",
        "--stall-check-shutdown-time-seconds=5",
    )
    hung = "ALLREDUCE 'allreduce.loss' on the GPU"

    def status():
        (seen,) = json.loads(run("--status", "--json", "--pid", str(launcher.pid)).stdout)["jobs"]
        return [(rank["state"], rank["waiting_on"][0]["operation"]) for rank in seen["ranks"]]

    with started(*arguments, env=environment) as launcher:
        read_until(launcher.stderr.fileno(), f"ranks 0-1 wait for NCCL in {hung}".encode())
        assert status() == [("waiting", hung)] * 2
        errors = launcher.communicate(timeout=HANG_GUARD)[1].decode()
    assert launcher.returncode == 1
    assert errors.count("HorovodInternalError: the job stalled for 5 s") == 2, errors
