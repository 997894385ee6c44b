"""One timeline for hosts that share neither a clock nor a file system."""

import collections

from lab import Cluster
from lab.host import wait_until
from perfetto_reader import read_slices
from rank_report import program

STEPS = 10
# Rank 1 is late in every step. After half of them, all ranks shut down and join again.
TRAIN = f"""
    from horovod.common.objects import as_buffer
    message = as_buffer(array.array("B", bytes(100_000)))
    print("clock", time.monotonic())
    for _ in range(2):
        init()
        for _ in range({STEPS // 2}):
            time.sleep(0.1 * rank())
            sum_of_ranks()
            call = _native.recv if rank() else _native.send
            call((message,), None, "message", "x", 0, 1 - rank())
        sum_of_ranks()
        shutdown()
"""


def test_all_ranks_are_on_one_clock_across_a_new_init():
    with Cluster(2, sshd=False, shared_home=False) as cluster:
        h1, h2 = cluster.hosts
        h2.administer("unshare --time --fork --monotonic 86400 /usr/sbin/sshd -E /run/lab/sshd.log")
        wait_until(lambda: "listening" in h2.path("/run/lab/sshd.log").read_text(), "sshd on h2")
        options = "-np", 2, "-H", "h1,h2", "--timeline-filename", "trace.json"
        output = h1.check("horovodrun", *options, *program(TRAIN))
        assert not h2.path("trace.json").exists()
        slices = read_slices(h1.path("trace.json"))

    early, late = sorted(float(line.split()[-1]) for line in output.splitlines())
    assert late - early > 86_000
    spans = collections.defaultdict(list)
    for each in slices:
        spans[each.rank, each.name].append(each)
    first, second = "rank 0 on h1", "rank 1 on h2"
    assert len(spans[None, "INIT"]) == 1
    assert len(spans[first, "ALLREDUCE"]) == len(spans[second, "ALLREDUCE"]) == STEPS + 2
    assert [each.operation for each in spans[first, "SEND"]] == ["message.x to rank 1"] * STEPS
    assert [each.operation for each in spans[second, "RECV"]] == ["message.x from rank 0"] * STEPS

    # No effect precedes its cause, by more than a busy host can delay the reading of a clock.
    slack = 0.02
    for caller, other in (first, second), (second, first):
        for call, transfer in zip(spans[caller, "NEGOTIATE_ALLREDUCE"], spans[other, "ALLREDUCE"]):
            assert call.start < transfer.start + slack
    for sent, received in zip(spans[first, "SEND"], spans[second, "RECV"]):
        assert sent.start < received.end + slack
