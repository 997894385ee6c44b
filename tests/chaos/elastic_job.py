"""Runs the plan of an elastic job, which must survive every fault and report no other."""

from __future__ import annotations

import re
import time

from fault_injection.audit import await_commit, finish_and_audit
from fault_injection.faults import BROKEN_LINK, FAULTS, NO_CONNECTION, cut_between_peers
from fault_injection.job import Job, Worker
from fault_injection.suspensions import SUSPENSIONS, suspend
from tests.chaos.outages import interrupt, mend_when_due
from tests.chaos.plan import MARGIN, PEER_CUTS, Injection, Plan

_CUT_PEER_IS_BANNED = f"({BROKEN_LINK}|{NO_CONNECTION}); h[23] is blacklisted"


class ElasticRun:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._last_blow = 0.0
        self._harmed: set[Worker] = set()
        # An expected message, and a host whose loss may hide it.
        self._due: list[tuple[str, str | None]] = []
        self._allowed = [r"the job goes on at size \d+, on .*"]

    def run(self, plan: Plan) -> None:
        self._job.launch(plan.workers, "--min-np", 1, "--gloo-timeout-seconds", plan.silence_limit)
        for injection in plan.injections:
            self._await_moment(injection)
            if plan.is_survived(injection):
                self._outlast(injection)
            else:
                self._deal(injection)
                mend_when_due(self._job, injection, self._last_blow)
        self._await_training()
        finish_and_audit(self._job)
        self._check_blame()

    def _await_moment(self, injection: Injection) -> None:
        job = self._job
        if injection.moment == "training":
            self._await_training()
        elif injection.moment == "reset":
            job.await_while_running(self._has_noticed, "a reset")
        job.await_while_running(lambda: self._occupant(injection.slot), "the victim's start")
        time.sleep(injection.delay)

    def _outlast(self, injection: Injection) -> None:
        job = self._job
        mended_at = interrupt(job, injection)
        job.await_while_running(
            lambda: any(each["time"] > mended_at for each in job.notes("committed")), "a commit"
        )
        time.sleep(MARGIN)  # Two outages must not add up to one silence.
        assert (job.notes("reset"), job.log()) == ([], []), "an outage was taken for a fault"

    def _deal(self, injection: Injection) -> None:
        job, victim = self._job, self._occupant(injection.slot)
        assert victim is not None
        if injection.what in SUSPENSIONS:
            suspend(job, injection.what)
        elif injection.what in PEER_CUTS:
            self._last_blow = cut_between_peers(job, PEER_CUTS[injection.what])
            self._due.append((_CUT_PEER_IS_BANNED, None))
            self._allowed.append(NO_CONNECTION)
        else:
            self._harm(injection.what, victim)

    def _harm(self, name: str, victim: Worker) -> None:
        fault = FAULTS[name]
        self._last_blow = fault.inject(self._job, victim)
        self._harmed.add(victim)
        if fault.takes_host:
            cause = fault.verdict.format(host=victim.host)
            self._due.append((f"{cause}; {victim.host} is blacklisted", None))
            return
        tagged = rf"(rank {victim.tag} on {victim.host}|rank \d+ on {victim.host} "
        tagged += rf"\(tagged \[{victim.tag}]\))"
        cause = fault.verdict.replace("rank {rank} on {host}", tagged)
        self._due.append((f"{cause}; starting another in its place", victim.host))
        if name.startswith("exit"):  # sys.exit may interrupt init, which then says so first.
            self._allowed.append(f"{tagged} gave up during init")

    def _occupant(self, slot: int) -> Worker | None:
        """The worker that is in this slot now, and has not been harmed."""
        host = self._job.ranks[slot]
        place = (host, slot - self._job.ranks.index(host))
        starts = [e for e in self._job.notes("started") if (e["host"], e["local_rank"]) == place]
        return next((w for w in map(Worker.of, starts[-1:]) if w not in self._harmed), None)

    def _banned(self) -> set[str]:
        return set(re.findall(r"(h\d) is blacklisted", "\n".join(self._job.launcher_messages())))

    def _has_noticed(self) -> bool:
        """Whether the launcher has begun to react. It reports a worker only after its exit."""
        resets = self._job.notes("reset")
        return any(each["time"] > self._last_blow for each in resets) or not self._unsaid()

    def _unsaid(self) -> list[str]:
        launcher_messages, banned, unsaid = self._job.launcher_messages(), self._banned(), []
        for pattern, host in self._due:
            said = next(
                (message for message in launcher_messages if re.fullmatch(pattern, message)), None
            )
            if said is not None:
                launcher_messages.remove(said)
            elif host not in banned:
                unsaid.append(pattern)
        return unsaid

    def _await_training(self) -> None:
        """Wait until all slots train, except those of lost hosts."""
        self._job.await_while_running(lambda: not self._unsaid(), "every fault to be named")
        self._check_blame()
        size = sum(host not in self._banned() for host in self._job.ranks)
        await_commit(self._job, size, after=self._last_blow)

    def _check_blame(self) -> None:
        launcher_messages = self._job.launcher_messages()
        for pattern, _ in self._due:
            for said in [
                message for message in launcher_messages if re.fullmatch(pattern, message)
            ][:1]:
                launcher_messages.remove(said)
        for message in launcher_messages:
            is_allowed = any(re.fullmatch(pattern, message) for pattern in self._allowed)
            assert is_allowed, f"wrong blame: {message}"
            assert "blacklisted" not in message, f"wrong ban: {message}"
