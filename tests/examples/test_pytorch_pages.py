"""The snippets of the manual's pages on PyTorch, each among the names that it takes for granted."""

import re
import subprocess
import sys

from doc_snippets import run_on_ranks, snippets
from launcher_harness import HANG_GUARD
from mpi_libraries import mpi_variables
from own_job import clean_environment

SETTING = """
import os, torch, horovod.torch as hvd
from torch.utils.data import DataLoader, DistributedSampler

torch.manual_seed(0)
dataset, epochs, batch_size = torch.randn(16, 3), 2, 4
rank, steps = int(os.environ["HOROVOD_RANK"]), []
torch.manual_seed(1 + rank)
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)

def take_a_step(batch):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
    steps.append(batch)
"""
STEP = "take_a_step(dataset[rank::2])"
RANKS_AGREE = """
first, second = hvd.allgather(model.weight.detach())
assert torch.equal(first, second), (first, second)
"""


def test_the_beginning_of_a_script_and_the_scaled_step(tmp_path):
    beginning, scaled_step = snippets("guides/pytorch.md", "python")
    before = """
scaler, old = torch.amp.GradScaler("cpu"), model.weight.clone()
loss = model(dataset[list(sampler)]).square().mean()
"""
    after = "assert not torch.equal(old, model.weight)"
    run_on_ranks(tmp_path, SETTING, beginning, before, scaled_step, after, RANKS_AGREE)


def test_the_collectives_print_what_their_comments_say(tmp_path):
    blocking, asynchronous, ring, _ = snippets("guides/collectives.md", "python")
    expected = re.findall(r"^print.*  # (.*)", blocking + asynchronous, re.MULTILINE)
    output = run_on_ranks(tmp_path, blocking, asynchronous, ring, "assert baton == 1 - hvd.rank()")
    for rank in range(2):
        assert re.findall(rf"\[{rank}\]<stdout>:(.*)", output) == expected


def test_the_shared_tensor_is_summed(tmp_path):
    output = run_on_ranks(tmp_path, *snippets("guides/shared-memory.md", "python"))
    assert re.findall(r"<stdout>:(.*)", output) == ["tensor(2.)"] * 2


def test_mpi4py_sees_the_ranks(tmp_path):
    run_on_ranks(tmp_path, *snippets("guides/mpi.md", "python"), **mpi_variables("Open MPI"))


def test_process_sets(tmp_path):
    *_, sets = snippets("guides/collectives.md", "python")
    before, after = "tensor = torch.tensor(float(rank))", "assert average == 1 + rank % 2"
    run_on_ranks(tmp_path, SETTING, before, sets, after, ranks=4)


def test_the_elastic_loop(tmp_path):
    (loop,) = snippets("guides/elastic.md", "python")
    run_on_ranks(tmp_path, SETTING, loop, "assert len(steps) == 4", RANKS_AGREE)


def test_one_bit_adam_and_its_checkpoint(tmp_path):
    making, saving = snippets("guides/one-bit.md", "python")
    before = f"hvd.init()\ntrain = lambda model, optimizer: {STEP}"
    run_on_ranks(tmp_path, SETTING, before, making, saving, STEP, RANKS_AGREE)
    assert (tmp_path / "optimizer.pt").exists()


def test_the_backend_of_torch_distributed(tmp_path):
    joining, *_ = snippets("guides/torch-distributed.md", "python")
    after = (
        "one = torch.ones(1); dist.all_reduce(one); assert one == 2; dist.destroy_process_group()"
    )
    run_on_ranks(tmp_path, "import torch", joining, after)


def test_horovod_run_prints_what_its_comment_says():
    (script,) = snippets("guides/run-function.md", "python")
    command = sys.executable, "-c", script
    output = subprocess.check_output(
        command, env=clean_environment(), text=True, timeout=HANG_GUARD
    )
    assert output == script.rpartition("# ")[2]
