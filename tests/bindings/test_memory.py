"""On one host, the runtime's memory does not grow with the tensors."""

from own_job import run_on_two_ranks

PROGRAM = """
    import re, torch, horovod.torch as hvd
    def peak_mib():
        return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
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


def test_a_rank_adds_under_32_mib_for_tensors_of_128():
    job = run_on_two_ranks(PROGRAM)
    assert job.returncode == 0, job.stderr
    added = [float(line.rpartition(b":")[2]) for line in job.stdout.splitlines()]
    assert len(added) == 2
    assert max(added) < 32
