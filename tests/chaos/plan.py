"""The plan that a seed generates. It fixes everything but the scheduling of the processes."""

from __future__ import annotations

import random
from typing import NamedTuple

from fault_injection.faults import AGENT_FAULTS, DEATHS, HOST_FAULTS
from fault_injection.job import SILENCE_LIMIT, hosts_of_ranks, static_worker, worker_command
from fault_injection.suspensions import SUSPENSIONS

PEER_CUTS = {"cut h2>h3": ">", "cut h2<h3": "<", "cut h2<>h3": "<>"}
LINK_FAULTS = ("link down", "cut outward", "cut inward", "cut both ways")
# A job survives an outage that is this many seconds shorter than its silence limit, and resumes
# within as many of its end.
MARGIN = 2

PREEMPTIONS = [
    f"{name} to {receivers}"
    for name in ("SIGTERM", "SIGTERM", "SIGINT", "SIGKILL")
    for receivers in ("the launcher", "every process")
]

_PREEMPTED_SEEDS = 5  # One seed in so many. It is odd, so that each kind of job gets its turn.
_OUTAGE_SHARE = 0.4  # Of the jobs on several hosts.
# TCP retransmits after 0.2, 0.6, 1.4, 3, 6.2 and 12.6 s, so it alone would lose 7 s out of 9.
_OUTAGE_LIMITS = [SILENCE_LIMIT, SILENCE_LIMIT, SILENCE_LIMIT, 4, 6, 9]
_TORCH_SHARE = 0.1
_RANK_FAULTS = [*DEATHS, "stopped", "stopped"]
# A worker that exits with 0 has finished an elastic job, and so is no fault there.
_WORKER_FAULTS = ["killed", "killed", "crashed", "exit 7", "stopped"]
_HOST_FAULTS = [*AGENT_FAULTS, *AGENT_FAULTS, *HOST_FAULTS]


class Injection(NamedTuple):
    what: str  # A fault, a cut between peers, a suspension, or a preemption.
    # The victim is the worker that is now in this rank's initial slot. For a preemption, this is
    # the size of the job.
    slot: int
    # "start-up", "training", or "reset", which begins when the previous fault is noticed.
    moment: str
    delay: float
    seconds: float | None = None  # For an outage: the time after which the link is mended.

    def __str__(self) -> str:
        victim = "" if self.what in (*PEER_CUTS, *SUSPENSIONS) else f" slot {self.slot}"
        victim = f" at size {self.slot}," if self.what in PREEMPTIONS else victim
        length = "" if self.seconds is None else f" for {self.seconds:.2f} s,"
        return f"{self.what}{victim}{length} {self.delay:.2f} s into {self.moment}"


class Plan(NamedTuple):
    is_elastic: bool
    layout: str
    workers: list[str]
    injections: list[Injection]
    silence_limit: int = SILENCE_LIMIT
    resume_interval: int | None = None  # Set for a job that is preempted.

    def is_survived(self, injection: Injection) -> bool:
        """Whether it is an outage that the job must outlast without a word."""
        return injection.seconds is not None and injection.seconds < self.silence_limit

    def __str__(self) -> str:
        faults = "; ".join(map(str, self.injections))
        return (
            f"{' '.join(self.workers[2:])} on {self.layout}, limit {self.silence_limit} s: {faults}"
        )


def draw_plan(seed: int) -> Plan:
    """Any four seeds in a row have a static and an elastic job, on one host and on three."""
    draw = random.Random(seed)
    if seed % _PREEMPTED_SEEDS == 0:
        layout = "h2:2,h1:1,h3:1" if seed % 2 else "h1:4"
        return _draw_preemptions(draw, layout, is_elastic=seed // 2 % 2 == 1)
    if seed % 2:
        # h2 and h3 are neighbours in these orders, and so have a connection.
        hosts = draw.choice([("h2", "h3", "h1"), ("h3", "h2", "h1"), ("h1", "h2", "h3")])
        layout = ",".join(f"{host}:{draw.randint(1, 2)}" for host in hosts)
        if draw.random() < _OUTAGE_SHARE:
            return _draw_outages(draw, layout, is_elastic=seed // 2 % 2 == 1)
    else:
        layout = f"h1:{draw.randint(2, 4)}"
    return _draw_elastic(draw, layout) if seed // 2 % 2 else _draw_static(draw, layout)


def _draw_static(draw: random.Random, layout: str) -> Plan:
    ranks = hosts_of_ranks(layout)
    slot = draw.randrange(len(ranks))
    what = _draw_fault(draw, layout, slot, _RANK_FAULTS + list(AGENT_FAULTS))
    count = draw.choice([1, 1000, 200_000])
    if draw.random() < 0.2:
        workers = static_worker("ring", count=count)
    else:
        pause, delay = draw.choice([0.001, 0.02]), draw.choice([0, 0, 0.05])
        workers = static_worker("loop", count=count, pause=pause, delay=delay)
    injections = [_time(draw, what, slot, draw.choice(["start-up", "training"]))]
    if draw.random() < 0.15:
        injections = [_draw_suspension(draw), injections[0]._replace(moment="training")]
        if "loop" in workers and draw.random() < 0.5:
            injections.pop()
    return Plan(False, layout, workers, injections)


def _draw_elastic(draw: random.Random, layout: str) -> Plan:
    """One worker on h1 is spared, so the state survives. No slot fails three times."""
    ranks = hosts_of_ranks(layout)
    spared = draw.choice([slot for slot, host in enumerate(ranks) if host == "h1"])
    targets = [slot for slot in range(len(ranks)) if slot != spared] * 2
    injections = [_draw_suspension(draw)] if draw.random() < 0.1 else []
    moments = ["training"] if injections else ["start-up", "training"]
    for _ in range(draw.randint(1, 3)):
        if not targets:
            break
        slot = targets.pop(draw.randrange(len(targets)))
        is_whole = all(injection.what not in _HOST_FAULTS for injection in injections)
        what = _draw_fault(draw, layout, slot, _WORKER_FAULTS, may_cut_peers=is_whole)
        injections.append(_time(draw, what, slot, draw.choice(moments)))
        moments = ["reset", "reset", "training"]
        if what in _HOST_FAULTS:
            targets = [each for each in targets if ranks[each] != ranks[slot]]
        elif what in PEER_CUTS:
            targets = [each for each in targets if ranks[each] == "h1"]
    steps_per_commit = draw.choice([1, 1, 3])
    if draw.random() < _TORCH_SHARE:
        workers = worker_command("torch_worker", steps_per_commit=steps_per_commit)
    else:
        pause = draw.choice([0, 0.05])
        workers = worker_command(
            "elastic_worker", steps_per_commit=steps_per_commit, reset_pause=pause
        )
    return Plan(True, layout, workers, injections)


def _draw_preemptions(draw: random.Random, layout: str, is_elastic: bool) -> Plan:
    """Without a pause, a worker spends much of its time inside `commit`."""
    module = "torch_worker" if draw.random() < _TORCH_SHARE else "elastic_worker"
    workers = worker_command(
        module,
        steps_per_commit=draw.choice([1, 1, 3]),
        pause=draw.choice([0, 0, 0.02]),
        is_sharded=draw.random() < 0.7,
    )
    injections = [
        _time(draw, draw.choice(PREEMPTIONS), draw.randint(1, 4), "training") for _ in range(3)
    ]
    return Plan(is_elastic, layout, workers, injections, resume_interval=draw.choice([0, 180]))


def _draw_outages(draw: random.Random, layout: str, is_elastic: bool) -> Plan:
    """Outages that the job must survive, and then perhaps one that is too long."""
    ranks, limit = hosts_of_ranks(layout), draw.choice(_OUTAGE_LIMITS)
    injections = []
    for moment in [draw.choice(["start-up", "training", "training"]), "training"][
        : draw.randint(1, 2)
    ]:
        what, slot = draw.choice([*LINK_FAULTS, *PEER_CUTS]), draw.randrange(len(ranks))
        seconds = (limit - MARGIN) * min(1, draw.uniform(0.1, 2))  # Half are as long as allowed.
        injections.append(_time(draw, what, slot, moment)._replace(seconds=seconds))
    # The expected messages name the usual limit.
    if limit == SILENCE_LIMIT and draw.random() < 0.6:
        what = draw.choice([*LINK_FAULTS, *(PEER_CUTS if ranks[-1] == "h1" else ())])
        slot = draw.choice([slot for slot, host in enumerate(ranks) if host != "h1"])
        seconds = limit + MARGIN + draw.random()
        injections.append(_time(draw, what, slot, "training")._replace(seconds=seconds))
    if is_elastic:
        workers = worker_command("elastic_worker", steps_per_commit=draw.choice([1, 3]))
    else:
        count, pause = draw.choice([1, 1000, 200_000]), draw.choice([0.001, 0.02])
        workers = static_worker("loop", count=count, pause=pause, sends=draw.random() < 0.5)
    return Plan(is_elastic, layout, workers, injections, limit)


def _draw_fault(
    draw: random.Random, layout: str, slot: int, anywhere: list[str], may_cut_peers: bool = True
) -> str:
    if hosts_of_ranks(layout)[slot] == "h1" or draw.random() < 0.35:
        return draw.choice(anywhere)
    if may_cut_peers and layout.split(",")[-1].startswith("h1") and draw.random() < 0.3:
        return draw.choice(list(PEER_CUTS))
    return draw.choice(_HOST_FAULTS)


def _draw_suspension(draw: random.Random) -> Injection:
    way = draw.choice(SUSPENSIONS)
    is_whole = way in ("Ctrl-Z", "every process")
    return _time(draw, way, 0, draw.choice(["start-up", "training"]) if is_whole else "training")


def _time(draw: random.Random, what: str, slot: int, moment: str) -> Injection:
    """Choose a time. Early ones are more likely, since much happens then."""
    return Injection(what, slot, moment, 0.5 * draw.random() ** 3)
