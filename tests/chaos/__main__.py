"""Runs jobs with random faults at random moments, on one host and on three, static and elastic.

A job fails on a hang, a wrong result, a wrong blame, or a process or segment that is left. An
elastic one also fails if it loses a committed step, or does not see each sample once. An outage of
a link that is 2 s shorter than the silence limit must be survived without a message. A job
that is preempted must resume from its folder, and after SIGTERM must have lost no commit.
"""

from __future__ import annotations

import argparse
import itertools
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

from fault_injection.job import Job
from tests.chaos.delays import Delay, summarise
from tests.chaos.elastic_job import ElasticRun
from tests.chaos.plan import draw_plan
from tests.chaos.preemption import run_preempted
from tests.chaos.static_job import run_static

# Several jobs may be importing PyTorch at once.
_TORCH_PATIENCE = 180


def run_job(seed: int) -> list[Delay]:
    plan = draw_plan(seed)
    patience = (
        {"patience": _TORCH_PATIENCE} if "fault_injection.torch_worker" in plan.workers else {}
    )
    with Job(plan.layout, **patience) as job:
        if plan.resume_interval is not None:
            run_preempted(job, plan)
            return []
        if not plan.is_elastic:
            return run_static(job, plan)
        ElasticRun(job).run(plan)
        return []


def has_outage(seed: int) -> bool:
    return any(injection.seconds is not None for injection in draw_plan(seed).injections)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__)
    parser.add_argument("--jobs", type=int, default=200, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="of the first job; the others count up")
    parser.add_argument("--at-once", type=int, default=6, help="side by side; default: %(default)s")
    parser.add_argument("--outages", action="store_true", help="skip the seeds that have none")
    args = parser.parse_args()
    if min(args.jobs, args.at_once) < 1:
        parser.error("--jobs and --at-once must be at least 1")
    return args


def main() -> int:
    args = parse_arguments()
    start, delays, failed = time.monotonic(), [], []
    with ThreadPoolExecutor(args.at_once) as pool:
        chosen = (s for s in itertools.count(args.seed) if not args.outages or has_outage(s))
        seeds = {pool.submit(run_job, s): s for s in itertools.islice(chosen, args.jobs)}
        try:
            for outcome in as_completed(seeds):
                seed, error = seeds[outcome], outcome.exception()
                print(f"{'FAILED' if error else 'ok'} seed {seed}: {draw_plan(seed)}", flush=True)
                if error is None:
                    delays += outcome.result()
                    continue
                failed.append(seed)
                print(textwrap.indent(f"{type(error).__name__}: {error}", "    "), flush=True)
        finally:
            for outcome in seeds:
                outcome.cancel()
    seconds = time.monotonic() - start
    print(f"\n{args.jobs - len(failed)} of {args.jobs} jobs passed, in {seconds:.0f} s")
    for line in summarise(delays):
        print(line)
    for seed in sorted(failed):
        print(f"Seed {seed} failed. Replay it with: scripts/chaos --jobs 1 --seed {seed}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
