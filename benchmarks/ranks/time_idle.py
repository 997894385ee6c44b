"""A rank that measures the share of a core that it uses while idle.

Usage: time_idle.py <seconds> <case>
"""

import sys
import time

import torch
from python_ranks import report

import horovod.torch as hvd


def main() -> None:
    seconds, case = sys.argv[1:]
    hvd.init()
    # Threads and connections that start on first use have to count too.
    hvd.synchronize(hvd.allreduce_async(torch.ones(2**20)))

    start, cpu_at_start = time.perf_counter(), time.process_time()
    time.sleep(float(seconds))
    share = (time.process_time() - cpu_at_start) / (time.perf_counter() - start)
    report(hvd.rank(), case, [max(hvd.allgather_object(share))])


if __name__ == "__main__":
    main()
