"""The simulation under the tests of CUDA tensors: it computes, and it finds a program's faults."""

import sys

import pytest
import simulated_cuda
import torch
from gpu_double import double, holding, recording_violations
from launcher_harness import run
from marks import needs_simulated_cuda
from own_job import clean_environment
from torch import nn

pytestmark = needs_simulated_cuda

DDP_ON_NCCL = """\
import os, sys, torch, torch.distributed as dist

rank = int(os.environ["HOROVOD_RANK"])
torch.cuda.set_device(rank)
store, device = dist.FileStore(sys.argv[1], 2), torch.device("cuda", rank)
dist.init_process_group("nccl", store=store, rank=rank, world_size=2, device_id=device)
model = torch.nn.Linear(1, 1, bias=False, device=device)
ddp = torch.nn.parallel.DistributedDataParallel(model, [rank], process_group=dist.new_group())
for _ in range(3):
    ddp.zero_grad()
    ddp(torch.full((1,), 1.0 + rank, device=device)).backward()
assert model.weight.grad.item() == 1.5
traded = torch.empty(2, device=device)
dist.all_to_all_single(traded, torch.arange(2.0, device=device) + 10 * rank)
assert traded.tolist() == [rank, 10 + rank]
dist.barrier()
dist.destroy_process_group()
print("done")
"""


def test_a_network_computes_what_it_does_on_the_cpu(on_one_gpu):
    def trained_on(device):
        torch.manual_seed(0)
        layers = nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
        model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 3)).double().to(device)
        optimizer = torch.optim.Adam(model.parameters())
        for images in torch.randn(2, 3, 1, 6, 6).double().to(device):
            nn.functional.cross_entropy(model(images), torch.arange(3, device=device)).backward()
            optimizer.step()
        return model.state_dict()

    torch.testing.assert_close(trained_on("cuda:1"), trained_on("cpu"), check_device=False)


def test_random_numbers_come_from_the_gpus_generator_alone(on_one_gpu):
    def draw():
        ones = torch.ones(64, device="cuda")
        return [nn.functional.dropout(ones).tolist(), torch.randn_like(ones).tolist()]

    host_state, state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = draw(), draw()
    torch.cuda.set_rng_state(state)
    assert draw() == first != second
    assert set(first[0]) == {0, 2}
    assert torch.equal(torch.get_rng_state(), host_state)


def test_tensors_on_different_devices_are_refused(on_one_gpu):
    for device in ("cpu", "cuda:1"):
        with pytest.raises(RuntimeError, match="same device"):
            torch.ones(2, device="cuda:0") + torch.ones(2, device=device)


@pytest.mark.parametrize("order", ["none", "wait_stream", "synchronize", "query"])
def test_kernels_on_two_streams_need_an_order(on_one_gpu, order):
    writer, reader = torch.cuda.Stream(), torch.cuda.Stream()
    with recording_violations() as violations:
        with torch.cuda.stream(writer):
            ones = torch.ones(2, device="cuda")
            ones.neg()  # This blocks until the first kernel has run, which must prove nothing.
        if order == "wait_stream":
            reader.wait_stream(writer)
        if order == "synchronize":
            writer.synchronize()
        while order == "query" and not writer.query():
            pass
        with torch.cuda.stream(reader):
            ones.sum()
        torch.cuda.synchronize()
    assert any("aten::sum" in each for each in violations) == (order == "none"), violations


@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_block_that_is_reused_too_early_is_found(on_one_gpu, is_recorded):
    reader = torch.cuda.Stream()
    with recording_violations() as violations:
        ones = torch.ones(2, device="cuda")
        reader.wait_stream(torch.cuda.current_stream())
        with holding(reader):
            with torch.cuda.stream(reader):
                ones.clone()
            if is_recorded:
                ones.record_stream(reader)
            del ones
            [torch.zeros(2, device="cuda") for _ in range(64)]
        torch.cuda.synchronize()
    assert bool(violations) != is_recorded, violations


def copy_past_the_override(target, source):
    from torch import _C, ops  # A function that names torch.ops cannot be sent to a rank.

    ops.aten.copy_.default.redispatch(_C.DispatchKeySet(_C.DispatchKey.CPU), target, source)


def test_a_kernel_without_an_override_is_a_violation(on_one_gpu):
    ones = torch.ones(2, device="cuda")
    with recording_violations() as violations, pytest.raises(RuntimeError):
        copy_past_the_override(ones, ones.double())
    assert "cannot run: override its operator" in violations[0]


def test_a_sleep_takes_the_streams_time(on_one_gpu):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    torch.cuda._sleep(30_000_000)
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) >= 30


def test_memory_runs_out_at_the_limit(on_one_gpu):
    double.set_option(b"memory_mib", 64)
    try:
        held = torch.empty(40 << 20, dtype=torch.uint8, device="cuda:3")
        assert torch.cuda.mem_get_info(3) == (24 << 20, 64 << 20)
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty_like(held)
    finally:
        double.reset()


def test_pytorchs_own_backend_nccl_runs_ddp(tmp_path):
    command = "-np", "2", sys.executable, "-c", DDP_ON_NCCL, str(tmp_path / "store")
    result = run(*command, env=clean_environment(**simulated_cuda.environment()), text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("done") == 2
