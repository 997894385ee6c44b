"""The recipes for Trainer, Accelerate and Lightning 2, beside plain PyTorch in one process."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from lab import HOME, Cluster
from lab.slurm import start_slurm
from recipes import changed, recipe
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
TOOLS = ["Trainer", "Accelerate", "Lightning 2"]
HANG_GUARD = 600
RATE, SAMPLES, STEPS = 1e-3, 12, 3
FLAG = "--torch-backend hvd"
WARNING = "--torch-backend hvd had no effect"
COMMANDS = {
    "locally": "horovodrun -np 2 {} python train.py",
    "in Slurm on one node": "sbatch --wait -o log -N1 -n2 --wrap 'horovodrun {} python train.py'",
    "in Slurm on two nodes": "sbatch --wait -o log -N2 -n2 --wrap 'horovodrun {} python train.py'",
}
WITHOUT_THE_SETTING = {
    "Trainer": ["    use_cpu=True,\n"],
    "Accelerate": ["cpu=True"],
    "Lightning 2": [
        '    strategy="ddp",\n',
        '    devices=int(os.environ["LOCAL_WORLD_SIZE"]),\n',
        '    num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),\n',
    ],
}
# It only looks on, and saves what the rank saw when the script ends.
OBSERVER = """
import atexit, os, socket, torch.distributed as dist

seen = {"batches": [], "host": socket.gethostname(), "weights": dict(model.named_parameters())}

def record(module, arguments, named):
    seen["batches"].append(named["input_ids"].clone())
    group = dist.group.WORLD
    seen["backend"] = group and group._get_backend(torch.device("cpu")).name()

model.register_forward_pre_hook(record, with_kwargs=True)
atexit.register(torch.save, seen, "rank-" + os.environ["RANK"])
"""


@pytest.fixture(scope="module")
def host():
    """The first node. The hosts reach no model hub, so the user's home gets the model's files."""
    AutoModelForCausalLM.from_pretrained(MODEL)
    AutoTokenizer.from_pretrained(MODEL)
    folder = "models--" + MODEL.replace("/", "--")
    with Cluster(2, sshd=False) as cluster:
        start_slurm(cluster.hosts)
        first = cluster.hosts[0]
        shutil.copytree(Path(constants.HF_HUB_CACHE, folder), first.path(f"hub/{folder}"), True)
        first.administer(f"chown -R --reference={HOME} {HOME}/hub")
        yield first


def run_recipe(host, source, command):
    """Returns the output, and what each rank saw."""
    # Adam would hide a gradient of the wrong size, and dropout differs from one process's.
    start = changed(recipe("The model and the data"), ".train()", ".train()\n" + OBSERVER)
    start = changed(start, "AdamW(model.parameters(), lr=1e-4)", f"SGD(model.parameters(), {RATE})")
    start = changed(
        start, "(name).train", "(name, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0).train"
    )
    host.check("sh", "-c", "rm -f rank-* && : >log")
    host.write("train.py", start + source)
    variables = {"HF_HUB_CACHE": f"{HOME}/hub", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(
        **host.command("sh", "-c", command, variables=variables),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=HANG_GUARD,
        check=False,
    )
    output = result.stdout + result.stderr + host.path("log").read_text()
    assert result.returncode == 0, output
    return output, [torch.load(host.path(f"rank-{rank}")) for rank in range(2)]


def assert_one_process_agrees(ranks, clips):
    """On the ranks' batches together."""
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    start = {name: each.detach().clone() for name, each in model.named_parameters()}
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for batches in zip(*(rank["batches"] for rank in ranks)):
        optimizer.zero_grad()
        model(input_ids=torch.cat(batches), labels=torch.cat(batches)).loss.backward()
        if clips:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()

    def distance(weights):
        parts = [(weights[name] - each).norm() for name, each in model.named_parameters()]
        return torch.stack(parts).norm().item()

    for rank in ranks:
        assert distance(rank["weights"]) < distance(start) / 100


def samples_of(rank):
    return {tuple(row.tolist()) for batch in rank["batches"] for row in batch}


def check_training_together(host, tool, place, flag, backend):
    output, ranks = run_recipe(host, recipe(tool), COMMANDS[place].format(flag))
    assert WARNING not in output
    assert [rank["backend"] for rank in ranks] == [backend] * 2
    assert [rank["host"] for rank in ranks] == ["h1", "h2" if "two" in place else "h1"]
    assert [len(rank["batches"]) for rank in ranks] == [STEPS] * 2
    assert len(samples_of(ranks[0]) | samples_of(ranks[1])) == SAMPLES
    torch.testing.assert_close(ranks[0]["weights"], ranks[1]["weights"], rtol=0, atol=0)
    assert_one_process_agrees(ranks, clips=tool == "Trainer")


@pytest.mark.parametrize("place", ["locally", "in Slurm on two nodes"])
@pytest.mark.parametrize("tool", TOOLS)
def test_with_the_flag_the_ranks_share_the_data_and_match_one_process(host, tool, place):
    check_training_together(host, tool, place, FLAG, "hvd")


@pytest.mark.parametrize("place", ["in Slurm on one node", "in Slurm on two nodes"])
def test_lightning_finds_its_rank_in_a_batch_job_without_the_flag(host, place):
    check_training_together(host, "Lightning 2", place, "", "gloo")


@pytest.mark.parametrize("tool", TOOLS)
def test_without_its_setting_each_rank_trains_alone_and_the_launcher_warns(host, tool):
    source = recipe(tool)
    for setting in WITHOUT_THE_SETTING[tool]:
        source = changed(source, setting, "")
    output, ranks = run_recipe(host, source, COMMANDS["locally"].format(FLAG))
    assert WARNING in output
    assert [len(samples_of(rank)) for rank in ranks] == [SAMPLES] * 2
