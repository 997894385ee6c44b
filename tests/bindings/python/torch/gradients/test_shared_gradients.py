"""Gradients in shared memory must behave as those in any other memory."""

import copy
import os
import resource
from pathlib import Path

import pytest
import torch
from elastic_job import elastic_python, run_elastic, told
from marks import since
from own_job import run_on_two_ranks
from sample_tensors import assert_same
from torch import nn, optim

import horovod.torch as hvd

WIDTH = 300  # A matrix has 352 KiB.


def mapping_of(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop = (int(each, 16) for each in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < stop:
            return line
    raise AssertionError("the tensor is not mapped")


def is_shared(tensor):
    return " rw-s " in mapping_of(tensor) and "hvd-heap" in mapping_of(tensor)


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))


def wrap(model):
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    return hvd.DistributedOptimizer(optimizer, model.named_parameters(), op=hvd.Sum)


def backward(model, rank, step):
    generator = torch.Generator().manual_seed(100 * step + rank)
    model(torch.randn(4, WIDTH, generator=generator)).square().mean().backward()


def gradients_in_one_process(model, step):
    """Autograd adds the ranks' gradients in their order, as a sum on one host does."""
    alone = copy.deepcopy(model)
    alone.zero_grad(set_to_none=True)
    for rank in range(hvd.size()):
        backward(alone, rank, step)
    return [each.grad for each in alone.parameters()]


@pytest.fixture
def on_three_ranks(shared_job):
    return shared_job((3,), "shm")


@pytest.mark.usefixtures("on_three_ranks")
class TestOnOneHost:
    @since(2, 1)
    def test_large_gradients_are_shared_and_have_the_bits_of_one_process(self):
        model = build()
        optimizer = wrap(model)
        for step in range(4):
            expected = [each.clone() for each in gradients_in_one_process(model, step)]
            optimizer.zero_grad(set_to_none=True)
            backward(model, hvd.rank(), step)
            assert_same([each.grad for each in model.parameters()], expected)
            assert [is_shared(each.grad) for each in model.parameters()] == [True, False] * 2
            optimizer.step()
        # They have the same size, but are not made in backward.
        assert not is_shared(optimizer.state[model[0].weight]["momentum_buffer"])
        assert not is_shared(torch.empty_like(model[0].weight))

    def test_kept_gradients_keep_their_values_even_if_only_one_rank_keeps_them(self):
        model, kept = build(), []
        optimizer = wrap(model)
        for step in range(8):
            expected = gradients_in_one_process(model, step)[0].clone()
            optimizer.zero_grad(set_to_none=True)
            backward(model, hvd.rank(), step)
            assert_same(model[0].weight.grad, expected)
            if hvd.rank() == 1:
                kept.append((model[0].weight.grad.numpy(), expected))
            optimizer.step()
        for array, expected in kept:
            assert_same(torch.from_numpy(array), expected)
        # The pool has a limit, beyond which this rank's gradients were in ordinary memory.
        assert sum(is_shared(torch.from_numpy(array)) for array, _ in kept) <= 4

    def test_a_shared_gradient_can_grow_and_outlives_its_optimizer(self):
        model = build()
        optimizer = wrap(model)
        backward(model, hvd.rank(), 0)
        first, second = model[0].weight.grad, model[2].weight.grad
        expected = first.clone(), second.clone()
        del optimizer, model
        assert_same(first.resize_(2 * WIDTH, WIDTH)[:WIDTH], expected[0])
        assert_same(second, expected[1])

    @since(2, 1)
    def test_a_forked_child_has_a_copy_of_the_gradients(self):
        model = build()
        optimizer = wrap(model)
        backward(model, hvd.rank(), 0)
        gradient = model[0].weight.grad.numpy()
        expected = gradient.copy()
        from_parent, to_child = os.pipe()
        if (child := os.fork()) == 0:
            os.close(to_child)
            os.read(from_parent, 1)
            is_right = (gradient == expected).all()
            gradient[:] = 7
            files = [each.resolve().name for each in Path("/proc/self/fd").iterdir()]
            holds_heap = "hvd-heap" in Path("/proc/self/maps").read_text() + "".join(files)
            del gradient
            model.zero_grad(set_to_none=True)
            os._exit(0 if is_right and not holds_heap else 1)
        gradient[:] = 5
        os.close(to_child)
        os.close(from_parent)
        assert os.waitpid(child, 0)[1] == 0
        assert (gradient == 5).all()
        assert is_shared(model[0].weight.grad)
        optimizer.step()

    def test_convolutions_work_although_their_scratch_memory_has_the_size_of_a_gradient(self):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(64, 64, 3), nn.Conv2d(64, 64, 3))
        alone = copy.deepcopy(model)
        inputs = torch.randn(hvd.size(), 2, 64, 19, 19)
        for each in inputs:
            alone(each).sum().backward()
        optimizer = wrap(model)
        for _ in range(3):
            optimizer.zero_grad(set_to_none=True)
            model(inputs[hvd.rank()]).sum().backward()
            assert_same(model[0].weight.grad, alone[0].weight.grad)

    @since(2, 1)
    # PyTorch 2.6 still holds a gradient during its hook, so the last of a bucket is copied.
    @pytest.mark.parametrize("stage", [pytest.param(0, marks=since(2, 16)), 2])
    def test_backward_takes_no_new_pages_for_gradients(self, stage):
        width, layers = 3000, 3  # malloc always maps blocks of this size anew.
        model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))
        hvd.broadcast_parameters(model.state_dict(), 0)
        optimizer = optim.SGD(model.parameters(), lr=0.0)
        if stage:
            optimizer = hvd.ShardedOptimizer(optimizer, model.named_parameters(), stage=stage)
        else:
            optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
        faults = []
        for _ in range(6):
            optimizer.zero_grad(set_to_none=True)
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            model(torch.ones(1, width)).sum().backward()
            faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
            optimizer.step()
        assert min(faults) < 4 * width**2 / resource.getpagesize() / 2

    def test_empty_shared_gives_ordinary_tensors_that_are_reduced_in_place(self):
        whole = hvd.empty_shared((3, 50_000), torch.bfloat16)
        assert (whole.shape, whole.dtype, is_shared(whole)) == ((3, 50_000), torch.bfloat16, True)
        whole.fill_(1 + hvd.rank())
        hvd.allreduce_(whole[1:], op=hvd.Sum)
        assert [row.unique().tolist() for row in whole] == [[1 + hvd.rank()], [6], [6]]
        assert hvd.reducescatter(whole, op=hvd.Sum).unique().tolist() == [[6, 18, 18][hvd.rank()]]
        assert nn.Parameter(hvd.empty_shared(5)).dtype is torch.float32
        assert hvd.empty_shared(()).shape == ()
        assert hvd.empty_shared((0, 2), torch.bool).shape == (0, 2)
        with pytest.raises(MemoryError, match="cannot allocate"):
            hvd.empty_shared(2**60)
        with pytest.raises(RuntimeError, match="negative"):
            hvd.empty_shared(-1)


TRAINING = """
    import torch, horovod.torch as hvd
    hvd.init()
    layer = torch.nn.Linear(300, 300)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(layer.parameters(), 0.1))
    layer(torch.full((300,), 1.0 + hvd.rank())).sum().backward()
    assert (layer.weight.grad == 1.5).all()
    print("hvd-heap" in open("/proc/self/maps").read())
"""


def test_a_variable_keeps_pytorchs_own_allocator():
    job = run_on_two_ranks(TRAINING, HOROVOD_SHARED_GRADIENTS="off")
    assert (job.returncode, job.stdout.count(b"False")) == (0, 2), job.stderr


LITTLE_ADDRESS_SPACE = """
    import resource, torch, horovod.torch as hvd
    hvd.init()
    tensor = hvd.empty_shared(2**26).fill_(1)
    def used(): return int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    def leave(mib): resource.setrlimit(resource.RLIMIT_AS, (used() + mib * 2**20,) * 2)
    if hvd.rank() == 0:  # The other rank must then copy its tensor too.
        leave(400)
    hvd.allreduce_(tensor, op=hvd.Sum)
    torch.empty(2**26)  # The peer's heap would have taken this room.
    leave(100)
    from_parent, to_child = os.pipe()
    if (child := os.fork()) == 0:
        os.read(from_parent, 1)
        os._exit(0 if tensor.numpy().min() == tensor.numpy().max() == 2 else 1)
    tensor.fill_(7)
    os.write(to_child, b"x")
    assert os.waitpid(child, 0)[1] == 0
    assert hvd.allreduce_(tensor).min() == 7
"""


def test_a_limit_on_address_space_stops_neither_the_program_nor_its_child():
    job = run_on_two_ranks(LITTLE_ADDRESS_SPACE, OMP_NUM_THREADS="1")
    assert job.returncode == 0, job.stderr


# Rank 1 is stopped in the middle of its sums, and rank 2 dies. Rank 0 then uses its memory for
# something else, before it lets rank 1 go on.
LATE_PEER = """
    import threading, torch, horovod.torch as hvd
    hvd.init()
    if not is_first_time(f"rank {hvd.rank()}"):
        sys.exit()
    tensor, pids = hvd.empty_shared(2**24), hvd.allgather_object(os.getpid())
    hvd.allreduce_(tensor.fill_(0))
    tensor.fill_(1)
    def stop_and_kill():
        while tensor[len(tensor) // 3 + 100] == 1:
            pass
        os.kill(pids[1], signal.SIGSTOP)
        os.kill(pids[2], signal.SIGKILL)
    if hvd.rank() == 0:
        threading.Thread(target=stop_and_kill).start()
    try:
        while True:
            hvd.allreduce_(tensor, op=hvd.Sum)
    except HorovodInternalError:
        if hvd.rank() == 1:
            is_first_time("rank 1 has ended")
        else:
            tensor.fill_(-1)
            os.kill(pids[1], signal.SIGCONT)
            while not os.path.exists(os.environ["JOB_FOLDER"] + "/rank 1 has ended"):
                time.sleep(0.01)
            tell(tensor.unique().tolist())
    hvd.shutdown()
    hvd.init()
"""


def test_a_peer_that_goes_on_after_a_death_cannot_change_a_survivors_tensor(tmp_path):
    assert told(run_elastic(tmp_path, "localhost:3", elastic_python(LATE_PEER))) == [[-1]]
