"""What is timed. The programs read a case as "<kind>:<size>:<calls per sample>".

Each call in place multiplies the values by the number of ranks, so float32 limits the calls.
"""

from __future__ import annotations

KIB = 2**10
MIB = 2**20


def sized(size: int, kind: str = "allreduce", most_calls: int = 100) -> str:
    return f"{kind}:{size}:{max(1, min(most_calls, 32 * MIB // size))}"


def kibibytes(tensors: int) -> str:
    """Return the case of as many asynchronous allreduces of 1 KiB."""
    return f"kibibytes:{tensors}:{max(1, 2000 // tensors)}"


SWEEP = [4, 64, KIB, 16 * KIB, 64 * KIB, 512 * KIB, 4 * MIB, 64 * MIB]
OTHER_COLLECTIVES = ["allgather", "broadcast", "alltoall", "reducescatter"]
ALLREDUCES = [*map(sized, SWEEP)]
NATIVE = [
    *ALLREDUCES,
    sized(4 * MIB, "allreduce-to"),
    *(sized(4 * MIB, kind) for kind in OTHER_COLLECTIVES),
]
# Roundel's allreduce in memory from hvd_allocate_shared, by its size.
SHARED = {size: sized(size, "allreduce-shared") for size in (4 * MIB, 64 * MIB)}

RESNET = "resnet:50:1"
PYTHON = [sized(4), sized(4, "allreduce-to"), sized(4 * MIB), kibibytes(1000), RESNET]
JULIA = [sized(4), sized(64 * KIB), sized(4 * MIB)]
MLP = "mlp:1"
CONVNET = "convnet:3"
# The number of parameters of each model that the programs in ranks/ define.
PARAMETERS = {RESNET: 25_557_032, MLP: 12_453_130, CONVNET: 21_840}

GROWING_BYTES = [64 * KIB, 4 * MIB, 64 * MIB]  # Each is timed beside ten times as many.
GROWING_TENSORS = [100, 1000]
REVERSED_RECEIVES = ["reversed:2000:1", "reversed:20000:1"]

CROWD = 8
CROWDED = [sized(4, most_calls=30), sized(4 * MIB)]

SMALL_ON_LINK = sized(4, most_calls=50)


def summed_bytes(case: str) -> int | None:
    """Return the bytes that each rank contributes to one call, if the case is an allreduce."""
    if case in PARAMETERS:
        return 4 * PARAMETERS[case]
    kind, amount, *_ = case.split(":")
    unit = {"allreduce": 1, "allreduce-to": 1, "kibibytes": KIB}.get(kind)
    return unit and unit * int(amount)
