"""The contenders on one host, each with the settings that may suit it."""

from __future__ import annotations

import functools
import re
import sys
from pathlib import Path
from typing import Iterable, Iterator, Mapping, Sequence

import cases
from jobs import DEFAULT, HOROVODRUN, JULIA, MPICH, NATIVE, ONECCL, OPEN_MPI, RANKS, Job, run_here

# MPI allocates a buffer for each large call. Keeping it on the heap avoids page faults.
KEEP_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}
# Whichever transport a library was built with, it stays on this host.
ON_THIS_HOST = {
    "UCX_TLS": "self,sm",
    "FI_TCP_IFACE": "lo",
    "FI_SOCKETS_IFACE": "lo",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,sm",
}
FOR_MPI = {**KEEP_HEAP, **ON_THIS_HOST}

# By default, the kernel copies a large message between two ranks (cross-memory attach). Two copies
# through shared memory are faster on some machines.
TWO_COPIES = {"OMPI_MCA_smsc": "^cma"}
UCX_TWO_COPIES = {"UCX_TLS": "self,posix"}

OPEN_MPI_SETTINGS: dict[str, dict[str, str]] = {
    DEFAULT: {},
    "two copies": TWO_COPIES,
    "two copies, segmented ring": {
        **TWO_COPIES,
        "OMPI_MCA_coll_tuned_use_dynamic_rules": "1",
        "OMPI_MCA_coll_tuned_allreduce_algorithm": "5",
        "OMPI_MCA_coll_tuned_allreduce_algorithm_segmentsize": str(256 * cases.KIB),
    },
    "UCX, two copies": {
        **UCX_TWO_COPIES,
        "OMPI_MCA_pml": "ucx",
        # Otherwise Open MPI declines UCX on a host without InfiniBand.
        "OMPI_MCA_pml_ucx_tls": "any",
        "OMPI_MCA_pml_ucx_devices": "any",
    },
}
MPICH_SETTINGS: dict[str, dict[str, str]] = {
    DEFAULT: {},
    "UCX": {"MPIR_CVAR_NOLOCAL": "1"},
    "UCX, two copies": {"MPIR_CVAR_NOLOCAL": "1", **UCX_TWO_COPIES},
}

# UCC runs as Open MPI's component for collectives.
WITH_UCC = {
    "OMPI_MCA_coll_ucc_enable": "1",
    "OMPI_MCA_coll_ucc_priority": "100",
    "UCC_TLS": "self,ucp",
}
UCC_SETTINGS: dict[str, dict[str, str]] = {
    DEFAULT: {},
    "two copies": UCX_TWO_COPIES,
    "two copies, pipelined": {
        **UCX_TWO_COPIES,
        "UCC_TL_UCP_ALLREDUCE_SRA_KN_PIPELINE": (
            "thresh=256K:fragsize=256K:nfrags=2:pdepth=1:parallel"
        ),
    },
}

WITH_ONECCL = {
    "CCL_ROOT": str(ONECCL),
    "I_MPI_ROOT": str(ONECCL),
    "LD_LIBRARY_PATH": str(ONECCL / "lib"),
    "CCL_ATL_TRANSPORT": "mpi",
    "I_MPI_FABRICS": "shm",
    "CCL_KVS_IFACE": "lo",
    # The calling thread does the work, since a worker thread would need a core of its own.
    "CCL_WORKER_OFFLOAD": "0",
}
ONECCL_SETTINGS: dict[str, dict[str, str]] = {
    "ring": {"CCL_ALLREDUCE": "ring"},
    "Intel MPI's allreduce": {"CCL_ALLREDUCE": "direct"},
    "segmented nreduce": {
        "CCL_ALLREDUCE": "nreduce",
        "CCL_ALLREDUCE_NREDUCE_SEGMENT_SIZE": str(512 * cases.KIB),
    },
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


def open_mpi(ranks: int = 2) -> list[object]:
    """Open MPI binds each rank to a core, unless there are more ranks than cores."""
    return [OPEN_MPI / "bin/mpirun", "--allow-run-as-root", "--oversubscribe", "-np", ranks]


def mpich(folder: Path = MPICH) -> list[object]:
    on_loopback = "-hosts", "127.0.0.1", "-iface", "lo"
    return [folder / "bin/mpirun", *on_loopback, "-bind-to", "core", "-np", 2]


def python(script: str) -> list[object]:
    return [sys.executable, RANKS / script]


def floor(samples: int, timed: Iterable[str]) -> Job:
    """Return the job in which one core sums the bytes of each allreduce among these cases."""
    sizes = sorted({size for size in map(cases.summed_bytes, timed) if size})
    return job(("floor", "One core", DEFAULT), [NATIVE / "time_floor", samples, *sizes])


def require_ucc(variables: Mapping[str, str]) -> None:
    """Exit unless UCC's trace shows every size. Open MPI silently runs what UCC declines."""
    command = [
        *open_mpi(),
        NATIVE / "time_ompi",
        1,
        *(f"allreduce:{size}:1" for size in cases.SWEEP),
    ]
    trace = run_here(command, {**variables, "UCC_COLL_TRACE": "info"})
    lengths = re.findall(r"coll_init: Allreduce .*, (\d+), float32", trace)
    if missing := [size for size in cases.SWEEP if str(size // 4) not in lengths]:
        sys.exit(
            f"UCC did not run the allreduces of {missing} bytes. Does ompi_info list coll ucc?"
        )


def from_c(samples: int) -> Iterator[Job]:
    work, allreduces = [samples, *cases.NATIVE], [samples, *cases.ALLREDUCES]
    command = [*horovodrun(), NATIVE / "time_roundel", *work, *cases.SHARED.values()]
    yield job(("c", "Roundel", DEFAULT), command)
    yield floor(samples, cases.NATIVE)
    for setting, variables in OPEN_MPI_SETTINGS.items():
        command = [*open_mpi(), NATIVE / "time_ompi", *work]
        yield job(("c", "Open MPI 5", setting), command, {**FOR_MPI, **variables})
    for setting, variables in MPICH_SETTINGS.items():
        command = [*mpich(), NATIVE / "time_mpich", *work]
        yield job(("c", "MPICH 5", setting), command, {**FOR_MPI, **variables})
    for setting, variables in UCC_SETTINGS.items():
        with_ucc = {**FOR_MPI, **WITH_UCC, **variables}
        require_ucc(with_ucc)
        yield job(("c", "UCC", setting), [*open_mpi(), NATIVE / "time_ompi", *allreduces], with_ucc)
    if (ONECCL / "include/mpi.h").exists():
        for setting, variables in ONECCL_SETTINGS.items():
            # Intel MPI's own launcher would ask the name server about this host's addresses.
            command = [*mpich(), NATIVE / "time_oneccl", *allreduces]
            yield job(("c", "oneCCL", setting), command, {**FOR_MPI, **WITH_ONECCL, **variables})


def from_python(samples: int, horovod: Path) -> Iterator[Job]:
    timer, work = python("time_tensors.py"), [samples, *cases.PYTHON]
    yield job(("python", "Roundel", DEFAULT), [*horovodrun(), *timer, "horovod", *work])
    command = [*horovodrun(), *timer, "torch", *work]
    yield job(("python", "torch.distributed", DEFAULT), command, KEEP_HEAP)
    yield floor(samples, cases.PYTHON)
    for setting, folder, launch, variables in (
        *(
            (f"Open MPI 5, {name}", OPEN_MPI, open_mpi(), OPEN_MPI_SETTINGS[name])
            for name in (DEFAULT, "two copies, segmented ring", "UCX, two copies")
        ),
        ("MPICH 5", MPICH, mpich(), {}),
    ):
        yield job(
            ("python", "mpi4py", setting),
            [*launch, *timer, "mpi4py", *work],
            {**FOR_MPI, "MPI4PY_LIBMPI": str(folder / "lib/libmpi.so"), **variables},
        )
    for setting, variables in HOROVOD_SETTINGS.items():
        command = [*mpich(horovod), horovod / "bin/python", timer[1], "horovod", *work]
        yield job(("python", "Horovod", setting), command, {**FOR_MPI, **variables})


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


def with_pytorch(samples: int) -> Iterator[Job]:
    yield from training(samples)
    yield floor(samples, [cases.MLP, cases.CONVNET])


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
    # MPICH is left out. Even when told to yield its core, it takes many times as long.
    command = [*open_mpi(cases.CROWD), NATIVE / "time_ompi", *work]
    yielding = {**FOR_MPI, "OMPI_MCA_mpi_yield_when_idle": "1"}
    for setting in (DEFAULT, "two copies", "two copies, segmented ring"):
        variables = {**yielding, **OPEN_MPI_SETTINGS[setting]}
        yield job(("crowded", "Open MPI 5", f"yielding, {setting}"), command, variables)


def idle(seconds: int) -> Iterator[Job]:
    for case, shm in (("shm", "1"), ("tcp", "0")):
        command = [*horovodrun(), *python("time_idle.py"), seconds, case]
        yield job(("idle", "Roundel", DEFAULT), command, {"HOROVOD_SHM": shm})
