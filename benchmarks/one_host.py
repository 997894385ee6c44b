"""The contenders on one host, each with the settings that may suit it."""

from __future__ import annotations

import functools
import sys
from pathlib import Path
from typing import Iterator, Mapping, Sequence

import cases
from jobs import DEFAULT, HOROVODRUN, JULIA, NATIVE, RANKS, Job, run_here

# MPI allocates a buffer for each large call. Keeping it on the heap avoids page faults.
KEEP_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}
# Whichever transport MPICH was built with, it stays on this host.
MPICH_ON_LOOPBACK = {"UCX_TLS": "self,sm", "FI_TCP_IFACE": "lo", "FI_SOCKETS_IFACE": "lo"}

OPEN_MPI_SETTINGS: dict[str, dict[str, str]] = {
    DEFAULT: {},
    "ring": {"coll_tuned_use_dynamic_rules": "1", "coll_tuned_allreduce_algorithm": "4"},
    "two copies": {"btl_vader_single_copy_mechanism": "none"},
}
MPICH_SETTINGS: dict[str, dict[str, str]] = {
    DEFAULT: {},
    "UCX": {"MPIR_CVAR_NOLOCAL": "1"},
}
HOROVOD_SETTINGS: dict[str, dict[str, str]] = {
    DEFAULT: {},
    "0.1 ms cycle": {"HOROVOD_CYCLE_TIME": "0.1"},
}


def job(
    names: tuple[str, str, str],
    command: Sequence[object],
    variables: Mapping[str, str] | None = None,
) -> Job:
    return Job(*names, functools.partial(run_here, command, variables or {}))


def horovodrun(ranks: int = 2) -> list[object]:
    return [HOROVODRUN, "-np", ranks]


def open_mpi(ranks: int, parameters: Mapping[str, str]) -> list[object]:
    on_this_host = {"pml": "ob1", "btl": "self,vader", "oob_tcp_if_include": "lo", **parameters}
    options = [word for pair in on_this_host.items() for word in ("--mca", *pair)]
    return ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-np", ranks, *options]


def mpich(launcher: object) -> list[object]:
    return [launcher, "-hosts", "127.0.0.1", "-iface", "lo", "-bind-to", "core", "-np", 2]


def python(script: str) -> list[object]:
    return [sys.executable, RANKS / script]


def from_c(samples: int) -> Iterator[Job]:
    work = [samples, *cases.NATIVE]
    yield job(("c", "Roundel", DEFAULT), [*horovodrun(), NATIVE / "time_roundel", *work])
    for setting, parameters in OPEN_MPI_SETTINGS.items():
        command = [*open_mpi(2, parameters), NATIVE / "time_ompi", *work]
        yield job(("c", "Open MPI", setting), command, KEEP_HEAP)
    for setting, variables in MPICH_SETTINGS.items():
        command = [*mpich("mpirun.mpich"), NATIVE / "time_mpich", *work]
        yield job(("c", "MPICH", setting), command, {**KEEP_HEAP, **MPICH_ON_LOOPBACK, **variables})


def from_python(samples: int, horovod: Path) -> Iterator[Job]:
    timer, work = python("time_tensors.py"), [samples, *cases.PYTHON]
    yield job(("python", "Roundel", DEFAULT), [*horovodrun(), *timer, "horovod", *work])
    command = [*horovodrun(), *timer, "torch", *work]
    yield job(("python", "torch.distributed", DEFAULT), command, KEEP_HEAP)
    yield job(("python", "mpi4py", DEFAULT), [*open_mpi(2, {}), *timer, "mpi4py", *work], KEEP_HEAP)
    for setting, variables in HOROVOD_SETTINGS.items():
        launch = [*mpich(horovod / "bin/mpirun"), horovod / "bin/python", timer[1]]
        yield job(
            ("python", "Horovod", setting),
            [*launch, "horovod", *work],
            {**KEEP_HEAP, **MPICH_ON_LOOPBACK, **variables},
        )


def from_julia(samples: int) -> Iterator[Job]:
    # Two times that should be nearly equal take more samples to tell apart.
    work = [10 * samples, *cases.JULIA]
    project = f"--project={RANKS.parents[1] / 'bindings/julia'}"
    timer = [JULIA, "--startup-file=no", project, RANKS / "time_julia.jl"]
    # The colon keeps Julia's own caches.
    variables = {"JULIA_DEPOT_PATH": f"{sys.prefix}/julia-depot:"}
    yield job(("julia", "Roundel", DEFAULT), [*horovodrun(), *timer, *work], variables)
    yield job(("julia", "Roundel from C", DEFAULT), [*horovodrun(), NATIVE / "time_roundel", *work])


def training(samples: int, part: str = "training") -> Iterator[Job]:
    timer = [*horovodrun(), *python(f"time_{part}.py")]
    # What is wanted is a small difference of two times, which takes more samples.
    yield job((part, "Roundel", DEFAULT), [*timer, 2 * samples, cases.MLP])
    yield job((part, "Roundel", DEFAULT), [*timer, 10 * samples, cases.CONVNET])


def growth(samples: int) -> Iterator[Job]:
    names = "growth", "Roundel", DEFAULT
    sizes = [cases.sized(times * size) for size in cases.GROWING_BYTES for times in (1, 10)]
    yield job(names, [*horovodrun(), NATIVE / "time_roundel", samples, *sizes])
    counts = sorted({times * count for count in cases.GROWING_TENSORS for times in (1, 10)})
    work = ["horovod", 2 * samples, *map(cases.kibibytes, counts)]
    yield job(names, [*horovodrun(), *python("time_tensors.py"), *work])
    work = [samples, *cases.REVERSED_RECEIVES]
    yield job(names, [*horovodrun(), *python("time_matching.py"), *work])


def crowded(samples: int) -> Iterator[Job]:
    work = [samples, *cases.CROWDED]
    command = [*horovodrun(cases.CROWD), NATIVE / "time_roundel", *work]
    yield job(("crowded", "Roundel", DEFAULT), command)
    command = [*open_mpi(cases.CROWD, {"mpi_yield_when_idle": "1"}), NATIVE / "time_ompi", *work]
    yield job(("crowded", "Open MPI", "yielding"), command, KEEP_HEAP)


def idle(seconds: int) -> Iterator[Job]:
    for case, shm in (("shm", "1"), ("tcp", "0")):
        command = [*horovodrun(), *python("time_idle.py"), seconds, case]
        yield job(("idle", "Roundel", DEFAULT), command, {"HOROVOD_SHM": shm})
