"""Checks Roundel on this machine's GPUs. The exit status is 1 if a part fails or does not run."""

import argparse
import collections
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

from gpu_check import machine, plan
from gpu_check.logs import Logs
from gpu_check.marks import FAILED, LEFT_OUT, MISSED, PASSED
from gpu_check.runner import CLEAN_UP_SECONDS, NOT_RUN, Outcome, Runner

ROOT = Path(__file__).resolve().parents[2]
BUDGET_SECONDS = 465
SHORT_JOBS = 4
# A rehearsal may have many ranks on few cores.
REHEARSAL_PATIENCE = 6


def parse_arguments():
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"of {', '.join(plan.PARTS)}; default: all")
    add("--logs", type=Path, metavar="DIR", help="default: a new temporary folder, which stays")
    add("--budget", type=float, metavar="SECONDS", help=f"for everything; default {BUDGET_SECONDS}")
    add("--rehearse", action="store_true", help="use simulated GPUs, and by default no budget")
    add("--gpus", type=int, metavar="N", help="how many GPUs a rehearsal simulates; default: 1")
    add("--short", action="store_true", help="run only the most important jobs")
    add("--bundle", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.parts) - set(plan.PARTS):
        parser.error(f"there is no part {min(unknown)}. The parts are {', '.join(plan.PARTS)}")
    if args.short and args.parts:
        parser.error("give either --short or parts")
    if args.gpus is not None and not (args.rehearse and 1 <= args.gpus <= plan.MOST_GPUS):
        parser.error(
            f"--gpus takes 1 to {plan.MOST_GPUS}, and needs --rehearse. "
            "Choose real GPUs with CUDA_VISIBLE_DEVICES"
        )
    if args.budget is None:
        args.budget = math.inf if args.rehearse else BUDGET_SECONDS
    if not args.budget > CLEAN_UP_SECONDS:
        parser.error(f"--budget must be over {CLEAN_UP_SECONDS}, which it keeps for cleaning up")
    return args


def prepend_path(*folders):
    entries = *map(str, folders), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, entries))


def install(bundle, scratch):
    """Makes Roundel available to the jobs. Returns the path of horovodrun, and its origin."""
    prepend_path(ROOT / "tests", ROOT / "examples")
    if bundle is None:
        return Path(sys.executable).with_name("horovodrun"), f"from {sys.prefix}"
    subprocess.run(["tar", "-xzf", bundle, "--no-same-owner", "-C", scratch], check=True)
    prepend_path(scratch / "python")
    os.environ["GPU_CHECK_DIGITS"] = str(scratch / "digits")
    revision = (scratch / "revision").read_text().strip()
    return scratch / "python/bin/horovodrun", f"from the bundle of revision {revision}"


def make_environment(args, scratch):
    environment = {
        **os.environ,
        "HOROVOD_VERBOSE": "1",
        "NCCL_DEBUG": "INFO",
        # All ranks are on this machine, which may have no other interface.
        "NCCL_NET": "Socket",
        "NCCL_SOCKET_IFNAME": "lo",
        "PYTHONFAULTHANDLER": "1",
        # Two small graphs are compiled sooner than a pool of compilers starts.
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TORCHINDUCTOR_CACHE_DIR": str(scratch / "inductor"),
        "TRITON_CACHE_DIR": str(scratch / "triton"),
    }
    for name in "HOROVOD_ENABLE_ASYNC_COMPLETION", "NCCL_DEBUG_FILE", "NCCL_SOCKET_FAMILY":
        environment.pop(name, None)
    # Some images have PyTorch without its bytecode, which each rank would then compile anew.
    if (torch := find_spec("torch")) and torch.cached and not os.path.exists(torch.cached):
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        environment["PYTHONPYCACHEPREFIX"] = str(scratch / "bytecode")
    if args.rehearse:
        environment.pop("CUDA_VISIBLE_DEVICES", None)
        environment.update(simulate(args, scratch))
    return environment


def simulate(args, scratch):
    sys.path.append(str(ROOT / "tests" / "gpu"))
    import simulated_cuda

    library = scratch / "simulated/libsimulated_gpu.so" if args.bundle else simulated_cuda.LIBRARY
    # TensorFlow's simulated GPU comes from these.
    prepend_path(ROOT / "tests/bindings/python/tensorflow", ROOT / "tests/support")
    return {
        **simulated_cuda.environment(library),
        "GPU_CHECK_REHEARSAL": "1",
        "SIMULATED_GPU_DEVICES": str(args.gpus or 1),
        "SIMULATED_GPU_MEMORY_MIB": "512",
    }


def name_gpus(environment, count):
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    return [str(each).strip() for each in (listed.split(",") if listed else range(count))][:count]


def choose_jobs(args, gpus, runner):
    jobs = plan.list_jobs(gpus)[: SHORT_JOBS if args.short else None]
    names = set(args.parts or plan.PARTS)
    if "tensorflow" in names and not args.short and not find_spec("tensorflow"):
        runner.record(Outcome("tensorflow", "", LEFT_OUT, "TensorFlow is not installed"))
        names.remove("tensorflow")
    return plan.select(jobs, names)


def conclude(outcomes, logs, seconds):
    counts = collections.Counter(each.verdict for each in outcomes)
    verdicts = PASSED, FAILED, NOT_RUN, MISSED, LEFT_OUT
    totals = ", ".join(f"{counts[each]} {each}" for each in verdicts if counts[each])
    logs.say(f"\nIn {seconds:.0f} s: {totals}. The logs are in {logs.summary.parent}")
    for verdict in FAILED, NOT_RUN, MISSED:
        if parts := [f"{each.part} ({each.job})" for each in outcomes if each.verdict == verdict]:
            logs.say(f"{verdict}: {', '.join(parts)}")
    return 1 if counts[FAILED] or counts[NOT_RUN] else 0


def check(args, scratch):
    began = time.monotonic()
    deadline = began + args.budget - CLEAN_UP_SECONDS
    logs = Logs((args.logs or Path(tempfile.mkdtemp(prefix="gpu-check-logs-"))).resolve())
    launcher, origin = install(args.bundle, scratch)
    environment = make_environment(args, scratch)
    findings = machine.examine(environment, logs, deadline - time.monotonic())
    if findings is None:
        logs.say(
            f"{FAILED}: {sys.executable} has no PyTorch that sees a GPU, so nothing was checked. "
            f"{logs.machine} says why"
        )
        return 1
    logs.say(f"{findings['text']}, Roundel {origin}")
    if args.rehearse:
        logs.say("This is a rehearsal on simulated GPUs, with small sizes. No real kernel runs.")
    patience = REHEARSAL_PATIENCE if args.rehearse else 1
    runner = Runner(str(launcher), environment, scratch, logs, deadline, patience)
    runner.run(choose_jobs(args, name_gpus(environment, findings["count"]), runner))
    return conclude(runner.outcomes, logs, time.monotonic() - began)


def main():
    args = parse_arguments()
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        return check(args, Path(scratch))


if __name__ == "__main__":
    sys.exit(main())
