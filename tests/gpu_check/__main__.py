"""Runs each check in each way that this machine's GPUs allow, and prints what came of it."""

import argparse
import os
import re
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

CHECKS = "conformance", "streams", "kill", "mnist", "tensorflow", "speed"
EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "pytorch_mnist.py"
LIMIT_SECONDS = 150
# NCCL takes ranks with different host ids for different hosts, and so lets them share a GPU.
AS_OWN_HOST = "sh", "-c", 'NCCL_HOSTID=gpu-check-$HOROVOD_RANK exec "$@"', "sh"
ON_FIRST_GPU = (
    "env",
    "CUDA_VISIBLE_DEVICES=" + os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
)


class Way(NamedTuple):
    name: str
    hosts: str
    wrapper: tuple = ()
    is_staged: bool = False
    checks: tuple = CHECKS[:-1]


def list_ways(gpus):
    staged = Way("2 ranks on one GPU, staged", "localhost:2", ON_FIRST_GPU, is_staged=True)
    wrapper = AS_OWN_HOST if gpus == 1 else ()
    ways = [
        Way("1 rank", "localhost:1", checks=("conformance", "speed") if gpus == 1 else CHECKS[:1]),
        staged,
        Way("2 ranks as 2 hosts, NCCL", "localhost:1,127.0.0.1:1", wrapper),
    ]
    if gpus == 1:  # Ranks that take turns on a GPU say nothing about speed.
        return [*ways, Way("3 ranks on one GPU, NCCL", "localhost:3", wrapper, checks=CHECKS[:2])]
    count = min(gpus, 3)
    return [*ways, Way(f"{count} ranks on their own GPUs", f"localhost:{count}", checks=CHECKS)]


def find_fault(check, way, size, status, output):
    if ("are staged through host memory" in output) != way.is_staged:
        return "the tensors took another way than they should"
    if "lacks our kernels" in output:
        return "the kernels did not load"
    if check == "kill":
        freed = re.findall(rf"out of every kernel: rank {size - 1} on \S+ was killed", output)
        return None if len(freed) == size - 1 else "not every survivor got out, with the cause"
    if status != 0:
        return f"it ended with status {status}"
    if check == "mnist" and float(re.search(r"images: ([\d.]+)%", output)[1]) < 95:
        return "the accuracy is below 95%"
    return None


def run(check, way, digits):
    size = sum(int(host.split(":")[1]) for host in way.hosts.split(","))
    program = {
        "mnist": (EXAMPLE, "--data-dir", digits),
        "tensorflow": ("-m", "gpu_check.tensorflow_ops"),
    }.get(check, ("-m", "gpu_check.rank", check))
    launcher = "timeout", str(LIMIT_SECONDS), "horovodrun", f"-np={size}", f"--hosts={way.hosts}"
    start = time.monotonic()
    job = subprocess.run(
        [*launcher, *way.wrapper, sys.executable, *program],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )
    fault = find_fault(check, way, size, job.returncode, job.stdout)
    verdict = f"FAILED: {fault}" if fault else "passed"
    print(f"{check:12}{way.name:32}{time.monotonic() - start:4.0f} s  {verdict}")
    shown = job.stdout.splitlines()[-40:] if fault else re.findall(r"figure: (.*)", job.stdout)
    print("".join(f"    {line}\n" for line in shown), end="", flush=True)
    return fault is None


def main():
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"of {', '.join(CHECKS)}; default: all")
    parser.add_argument("--digits", required=True, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not set(args.checks) <= set(CHECKS):
        parser.error(f"the checks are {', '.join(CHECKS)}")
    gpus = torch.cuda.device_count()
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    print(f"{gpus} x {torch.cuda.get_device_name()}, PyTorch {torch.__version__}, NCCL {nccl}")
    wanted = set(args.checks or CHECKS)
    if not args.checks and find_spec("tensorflow") is None:
        print("TensorFlow is not installed, so its ops are not checked")
        wanted.remove("tensorflow")
    passes = [
        run(check, way, args.digits)
        for way in list_ways(gpus)
        for check in way.checks
        if check in wanted
    ]
    print(f"{sum(passes)} of {len(passes)} passed")
    return 0 if all(passes) else 1


if __name__ == "__main__":
    sys.exit(main())
