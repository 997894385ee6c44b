"""Peak memory, as the kernel counts it."""

from marks import since
from own_job import run_on_two_ranks

PRELUDE = """
    import re, torch, horovod.torch as hvd
    def peak_mib():
        return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
"""
COLLECTIVES = """
    tensor = torch.full((2**25,), 2.0)
    halves = torch.full((2**25,), 2.0, dtype=torch.bfloat16)
    assert tensor.min() == halves.max() == 2  # Now, since PyTorch's code counts once it has run.
    before = peak_mib()
    hvd.init()
    for each in (tensor, halves):
        hvd.allreduce_(each)
        hvd.broadcast_(each, 1)
        hvd.allreduce_(each, op=hvd.Adasum)
    if hvd.rank() == 0:
        hvd.allreduce_(tensor, op=hvd.Max)
        hvd.allreduce_(tensor, op=hvd.Adasum)
    hvd.join()
    print(peak_mib() - before)
    assert tensor.min() == tensor.max() == halves.min() == halves.max() == 2
"""
STAGE_TWO = """
    hvd.init()
    def backward_of(width):
        model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(32)))
        optimizer = hvd.ShardedOptimizer(torch.optim.SGD(model.parameters(), 0.1), stage=2)
        before = peak_mib()
        model(torch.ones(4, width)).sum().backward()
        optimizer.synchronize()
        return peak_mib() - before
    backward_of(8)
    print(backward_of(2048))
"""
# Fusion differs from step to step, and the pool hands each gradient another block.
GRADIENTS = """
    import random, time
    hvd.init()
    def train(width):
        model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(16)))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.0))
        for parameter in model.parameters():
            parameter.register_hook(lambda _: time.sleep(random.random() * 0.003))
        before = peak_mib()
        for _ in range(8):
            optimizer.zero_grad(set_to_none=True)
            model(torch.ones(4, width)).sum().backward()
            optimizer.synchronize()
        return peak_mib() - before
    train(256)
    print(train(1448))
"""
REPLICA_CHECK = """
    from horovod.torch.replicas import ReplicaCheck
    hvd.init()
    def snapshot_of(width):
        names = {torch.ones(width, width): str(number) for number in range(32)}
        check = ReplicaCheck(hvd.global_process_set)
        before = peak_mib()
        check.measure(1, names, [])
        check.compare(2, name="optimizer")
        return peak_mib() - before
    snapshot_of(8)
    print(snapshot_of(2000))
"""


def added_mib(program):
    job = run_on_two_ranks(PRELUDE + program)
    assert job.returncode == 0, job.stderr
    first, second = (float(line.rpartition(b":")[2]) for line in job.stdout.splitlines())
    return max(first, second)


def test_a_rank_adds_under_32_mib_for_tensors_of_128():
    assert added_mib(COLLECTIVES) < 32


def test_the_gradients_that_stage_two_frees_leave_the_process():
    own_half, whole_gradient = 256, 16
    assert added_mib(STAGE_TWO) < own_half + 7 * whole_gradient


@since(2, 1)
def test_a_rank_maps_only_its_own_part_of_a_peers_gradients():
    gradients = 128
    assert added_mib(GRADIENTS) < 1.7 * gradients


def test_the_replica_check_adds_under_32_mib_for_weights_of_488():
    assert added_mib(REPLICA_CHECK) < 32
