"""One rank of a job. It calls the named functions in order, and stops at the first that fails."""

import argparse
import importlib
import os
import traceback

from gpu_check import marks


def take_place(args):
    """This must come before CUDA or NCCL is loaded, since they read their variables once."""
    if args.as_own_host:
        # NCCL lets ranks share a GPU if it takes them for different hosts. The process id serves
        # in an elastic job too, where a new worker gets a rank that a survivor has had.
        os.environ["NCCL_HOSTID"] = f"gpu-check-{os.getpid()}"
    if args.gpus:
        gpus = args.gpus.split(",")
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus[int(os.environ["HOROVOD_RANK"]) % len(gpus)]


def call(function, waits_for_peers):
    marks.current_function = function
    module, _, name = function.rpartition(".")
    try:
        if waits_for_peers:  # Otherwise a quick failure here could end a peer's previous part.
            importlib.import_module("horovod.common.waiting").barrier()
        getattr(importlib.import_module(module), name)()
    except marks.LeftOutError as reason:
        marks.write(marks.LEFT_OUT, str(reason))
    except BaseException as error:
        traceback.print_exc()
        marks.write(marks.FAILED, f"{type(error).__name__}: {error}"[:400])
        os._exit(1)  # An orderly exit would wait for a GPU that may never finish.
    else:
        marks.write(marks.PASSED)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("functions", nargs="+", help="as MODULE.NAME; the first joins the job")
    parser.add_argument("--as-own-host", action="store_true", help="pose to NCCL as another host")
    parser.add_argument("--gpus", help="the only GPU that each rank sees, with commas between")
    args = parser.parse_args()
    take_place(args)
    for index, function in enumerate(args.functions):
        call(function, waits_for_peers=index > 1)


if __name__ == "__main__":
    main()
