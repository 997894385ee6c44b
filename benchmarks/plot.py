"""Draws an allreduce's latency and bandwidth against its size."""

from __future__ import annotations

import statistics
from pathlib import Path

import cases
from jobs import Results
from matplotlib.figure import Figure

from horovod.benchmark.units import describe_bytes


def draw(results: Results, title: str, path: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    latency, bandwidth = figure.subplots(1, 2)
    for contender in ("Roundel", "Open MPI 5", "MPICH 5", "UCC", "oneCCL"):
        samples = [results.best(f"c {case}", contender) for case in cases.ALLREDUCES]
        if not all(samples):  # Not every machine has oneCCL.
            continue
        quartiles = zip(*(statistics.quantiles(each, n=4, method="inclusive") for each in samples))
        seconds = list(quartiles)
        microseconds = [[1e6 * time for time in line] for line in seconds]
        rates = [[size / time / 1e9 for size, time in zip(cases.SWEEP, line)] for line in seconds]
        for axes, (low, median, high) in ((latency, microseconds), (bandwidth, rates)):
            axes.plot(cases.SWEEP, median, marker="o", markersize=4, label=contender)
            axes.fill_between(cases.SWEEP, low, high, alpha=0.2)
    latency.set(yscale="log", ylabel="Time of one allreduce (µs)")
    bandwidth.set(ylabel="Size over time (GB/s)", ylim=(0, None))
    ticks = [4 * 16**power for power in range(7)]
    for axes in (latency, bandwidth):
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, map(describe_bytes, ticks))
        axes.grid(alpha=0.3)
    latency.legend()
    figure.suptitle(f"{title}\nA float32 sum from C on 2 ranks: median and quartiles", fontsize=10)
    figure.savefig(path, dpi=100)
