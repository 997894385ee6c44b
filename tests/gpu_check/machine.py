"""Records what the check runs on. As a program, it reports what PyTorch sees."""

import json
import os
import platform
import re
import sys
from importlib import metadata
from pathlib import Path

from gpu_check.processes import capture

# The first import of PyTorch may have to fetch gigabytes from a slow disk.
PROBE_SECONDS = 180
TOOL_SECONDS = 8
RELEVANT = re.compile(
    r"(CUDA|NCCL|NVIDIA|HOROVOD|TORCH|PYTORCH|TRITON|OMP|PYTHON|SIMULATED_GPU|GPU_CHECK).*"
    r"|PATH|LD_LIBRARY_PATH|LD_PRELOAD|TMPDIR"
)
SECRET = re.compile("SECRET|TOKEN|KEY|PASS|AUTH|CREDENTIAL")
PACKAGES = re.compile(r"roundel|numpy|triton|torch|tensorflow.*|nvidia.*")
# These say what NCCL finds of the network, the memory and the PCI bus.
SYSTEM = (
    "grep PRETTY /etc/os-release; ldd --version | head -1; nproc; head -3 /proc/meminfo; "
    "df -h /dev/shm; ulimit -a; cat /proc/net/dev; grep . /sys/class/net/*/flags; "
    "ls /sys/class/pci_bus /dev/nvidia*"
)


def examine(environment, logs, seconds):
    """Returns the findings of `report`, or None if PyTorch sees no GPU."""
    logs.describe_machine("System", f"{platform.platform()}\n{sys.executable} {sys.version}")
    logs.describe_machine("Variables", describe_variables(environment))
    for command in ["sh", "-c", SYSTEM], ["sh", "-c", "nvidia-smi; nvidia-smi topo -m"]:
        logs.describe_machine(command[-1], capture(command, os.environ, TOOL_SECONDS))
    probe = [sys.executable, "-m", "gpu_check.machine"]
    output = capture(probe, environment, min(PROBE_SECONDS, seconds))
    logs.describe_machine("PyTorch", output)
    findings = re.search(r"^findings: (.*)", output, re.MULTILINE)
    return json.loads(findings[1]) if findings else None


def describe_variables(environment):
    return "\n".join(
        f"{name}={'(withheld)' if SECRET.search(name) else value}"
        for name, value in sorted(environment.items())
        if RELEVANT.fullmatch(name)
    )


def report():
    for each in metadata.distributions():
        if PACKAGES.fullmatch(each.metadata["Name"] or ""):
            print(each.metadata["Name"], each.version, "in", Path(each.locate_file("")), flush=True)
    import torch

    torch.cuda.init()
    count = torch.cuda.device_count()
    for index in range(count):
        print(torch.cuda.get_device_properties(index))
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    versions = f"PyTorch {torch.__version__}, CUDA {torch.version.cuda}, NCCL {nccl}"
    text = f"{count} x {torch.cuda.get_device_name()}, {versions}"
    print("findings:", json.dumps({"count": count, "text": text}), flush=True)


if __name__ == "__main__":
    report()
