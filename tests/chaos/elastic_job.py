"""Carries out the plan of an elastic job, which must get over every fault, and blame no other."""

from __future__ import annotations

import re
import time

from drill.audit import await_commit, finish_and_audit
from drill.faults import BROKEN_LINK, FAULTS, NO_CONNECTION, cut_between_peers
from drill.job import Job, Worker
from drill.suspensions import SUSPENSIONS, suspend
from tests.chaos.plan import PEER_CUTS, Blow, Plan

_CUT_PEER_IS_BANNED = f"({BROKEN_LINK}|{NO_CONNECTION}); h[23] is blacklisted"


class ElasticRun:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._last_blow = 0.0
        self._harmed: set[Worker] = set()
        self._due: list[tuple[str, str | None]] = []  # A remark, and a host whose loss may hide it.
        self._allowed = [r"the job goes on at size \d+, on .*"]

    def run(self, plan: Plan) -> None:
        self._job.launch(plan.workers, "--min-np", 1)
        for blow in plan.blows:
            self._deal(blow)
        self._await_training()
        finish_and_audit(self._job)
        self._check_blame()

    def _deal(self, blow: Blow) -> None:
        job = self._job
        if blow.moment == "training":
            self._await_training()
        elif blow.moment == "reset":
            job.await_while_running(self._has_noticed, "a reset")
        job.await_while_running(lambda: self._occupant(blow.slot), "the victim's start")
        time.sleep(blow.delay)
        victim = self._occupant(blow.slot)
        assert victim is not None
        if blow.what in SUSPENSIONS:
            suspend(job, blow.what)
        elif blow.what in PEER_CUTS:
            self._last_blow = cut_between_peers(job, PEER_CUTS[blow.what])
            self._due.append((_CUT_PEER_IS_BANNED, None))
            self._allowed.append(NO_CONNECTION)
        else:
            self._harm(blow.what, victim)

    def _harm(self, name: str, victim: Worker) -> None:
        fault = FAULTS[name]
        self._last_blow = fault.strike(self._job, victim)
        self._harmed.add(victim)
        if fault.takes_host:
            cause = fault.verdict.format(host=victim.host)
            self._due.append((f"{cause}; {victim.host} is blacklisted", None))
            return
        tagged = rf"(rank {victim.tag} on {victim.host}|rank \d+ on {victim.host} "
        tagged += rf"\(tagged \[{victim.tag}]\))"
        cause = fault.verdict.replace("rank {rank} on {host}", tagged)
        self._due.append((f"{cause}; starting another in its place", victim.host))

    def _occupant(self, slot: int) -> Worker | None:
        """The worker that is in this slot now, and has not been harmed."""
        host = self._job.ranks[slot]
        place = (host, slot - self._job.ranks.index(host))
        starts = [e for e in self._job.notes("started") if (e["host"], e["local_rank"]) == place]
        return next((w for w in map(Worker.of, starts[-1:]) if w not in self._harmed), None)

    def _banned(self) -> set[str]:
        return set(re.findall(r"(h\d) is blacklisted", "\n".join(self._job.remarks())))

    def _has_noticed(self) -> bool:
        """Or has begun to: the launcher speaks of a worker only when that has exited."""
        resets = self._job.notes("reset")
        return any(each["time"] > self._last_blow for each in resets) or not self._unsaid()

    def _unsaid(self) -> list[str]:
        remarks, banned, unsaid = self._job.remarks(), self._banned(), []
        for pattern, host in self._due:
            said = next((remark for remark in remarks if re.fullmatch(pattern, remark)), None)
            if said is not None:
                remarks.remove(said)
            elif host not in banned:
                unsaid.append(pattern)
        return unsaid

    def _await_training(self) -> None:
        """With every slot filled, but those of hosts that are lost."""
        self._job.await_while_running(lambda: not self._unsaid(), "every fault to be named")
        self._check_blame()
        size = sum(host not in self._banned() for host in self._job.ranks)
        await_commit(self._job, size, after=self._last_blow)

    def _check_blame(self) -> None:
        remarks = self._job.remarks()
        for pattern, _ in self._due:
            for said in [remark for remark in remarks if re.fullmatch(pattern, remark)][:1]:
                remarks.remove(said)
        for remark in remarks:
            is_allowed = any(re.fullmatch(pattern, remark) for pattern in self._allowed)
            assert is_allowed, f"wrong blame: {remark}"
            assert "blacklisted" not in remark, f"wrong ban: {remark}"
