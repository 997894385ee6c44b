"""A rank that measures the share of a core that it uses while idle. run.py starts it.

Usage: time_idle.py <result file> <seconds>
"""

import json
import sys
import time
from pathlib import Path

import torch

import horovod.torch as hvd


def main() -> None:
    result_file, seconds = Path(sys.argv[1]), float(sys.argv[2])
    hvd.init()
    # Threads and connections that start on first use have to count too.
    hvd.synchronize(hvd.allreduce_async(torch.ones(2**20)))

    start, cpu_at_start = time.perf_counter(), time.process_time()
    time.sleep(seconds)
    share = (time.process_time() - cpu_at_start) / (time.perf_counter() - start)

    busiest = max(hvd.allgather_object(share))
    if hvd.rank() == 0:
        result_file.write_text(json.dumps(busiest))


if __name__ == "__main__":
    main()
