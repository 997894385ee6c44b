"""`horovodrun --torch-backend hvd` with scripts that never mention Horovod."""

import sys
import textwrap

import pytest
from launcher_harness import run
from marks import since
from own_job import clean_environment

pytestmark = since(2, 6)
FLAG = "--torch-backend", "hvd"
WARNING = "--torch-backend hvd had no effect"


def run_script(source, *options):
    command = sys.executable, "-c", textwrap.dedent(source)
    result = run("-np", "2", *options, *command, env=clean_environment(), text=True)
    assert result.returncode == 0, result.stderr
    return result


def test_every_usual_backend_is_replaced_and_keeps_its_name():
    result = run_script(
        """
        import os, subprocess, sys, torch
        from torch.distributed import init_process_group
        import torch.distributed as dist

        def check(group, name):
            dist.all_reduce(total := torch.ones(1), group=group)
            assert total.item() == dist.get_world_size(group)
            assert dist.get_backend(group) == name
            assert group._get_backend(torch.device("cpu")).name() == "hvd"

        init_process_group()
        check(dist.group.WORLD, "undefined")
        for name in "nccl", "cpu:gloo,cuda:nccl", "gloo":
            check(group := dist.new_group(backend=name), name)
        dist.monitored_barrier(group)
        alone = dist.new_group([1], backend="gloo")
        if dist.get_rank() == 1:
            check(alone, "gloo")
        assert "HOROVOD_TORCH_BACKEND" not in os.environ  # Its children are no ranks.
        dist.destroy_process_group()
        """,
        *FLAG,
    )
    assert WARNING not in result.stderr


def test_a_default_group_of_another_size_may_follow(tmp_path):
    run_script(
        f"""
        import os, torch, torch.distributed as dist

        rank = int(os.environ["RANK"])
        for turn, size in enumerate([2, 1, 2]):
            if rank < size:
                store = dist.FileStore(f"{tmp_path}/{{turn}}", size)
                dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
                dist.all_reduce(total := torch.ones(1))
                assert total.item() == size
                dist.destroy_process_group()
        """,
        *FLAG,
    )


def test_without_the_flag_nothing_is_replaced_or_loaded():
    run_script("""
        import sys, torch, torch.distributed as dist

        dist.init_process_group("gloo")
        assert dist.group.WORLD._get_backend(torch.device("cpu")).name() == "gloo"
        assert "horovod" not in sys.modules
        group = dist.new_group(backend="hvd")  # The name is known without an import.
        dist.all_reduce(total := torch.ones(1), group=group)
        assert total.item() == 2
        dist.destroy_process_group()
    """)


@pytest.mark.parametrize(
    "source",
    ["", "import torch.distributed as d; d.init_process_group(); d.barrier()"],
    ids=["no group", "only a barrier"],
)
def test_a_job_whose_ranks_exchanged_nothing_gets_a_warning(source):
    assert WARNING in run_script(source, *FLAG).stderr


def test_an_elastic_job_refuses_the_flag():
    result = run("-np", "2", *FLAG, "--host-discovery-script", "true", "true", text=True)
    assert result.returncode != 0
    assert "cannot be used in an elastic job" in result.stderr
