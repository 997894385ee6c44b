"""ShardedOptimizer against ZeRO's formulas, and against PyTorch's ZeroRedundancyOptimizer."""

from __future__ import annotations

import math
import statistics
from typing import Iterator

from cases import MIB
from jobs import DEFAULT, Job, Results
from one_host import horovodrun, job, python
from report import Row

PART = "sharding"
RANKS = 4
PEER = "ZeroRedundancyOptimizer"
WAYS = {"Stage 1": "1", "Stage 2": "2", PEER: "zero", "DistributedOptimizer": "plain"}
BYTES_PER_PARAMETER = {"Stage 1": 8 + 8 / RANKS, "Stage 2": 4 + 12 / RANKS}


def jobs(samples: int) -> Iterator[Job]:
    for name, way in WAYS.items():
        command = [*horovodrun(RANKS), *python("time_sharding.py"), samples, way]
        yield job((PART, name, DEFAULT), command)


def judge(results: Results) -> Iterator[Row]:
    def of(case: str, name: str) -> list[float]:
        return results.best(f"{PART} {case}", name)

    for name in WAYS if of("step", PEER) else ():
        peak, step = max(of("memory", name)), statistics.median(of("step", name))
        if of_peers := max(of("peers", name), default=0):
            yield Row((f"{name}, peers' pages that it maps", f"{of_peers / MIB:.0f} MiB", ""), True)
        if name not in BYTES_PER_PARAMETER:
            yield Row((f"{name}, memory and step", f"{peak / MIB:.0f} MiB, {step:.2f} s", ""), True)
            continue
        formula = BYTES_PER_PARAMETER[name] * of("parameters", name)[0]
        limit = 1.15 * formula + 64 * MIB
        text = f"{peak / MIB:.0f} MiB (formula: {formula / MIB:.0f})"
        yield Row((f"{name}, memory", text, f"at most {limit / MIB:.0f} MiB"), peak <= limit)
        speed_up = statistics.median(of("step", PEER)) / step
        is_right = math.isclose(of("output", name)[0], of("output", PEER)[0], rel_tol=1e-3)
        text = f"{step:.2f} s, {speed_up:.2f}x {PEER}" + ("" if is_right else ", WRONG WEIGHTS")
        yield Row((f"{name}, step", text, "at least 1x"), speed_up >= 1 and is_right)
