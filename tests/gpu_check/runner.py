"""Runs jobs under horovodrun, gives each part its time, and finds out how each went."""

import collections
import shlex
import sys
import tempfile
import time
from typing import NamedTuple

from gpu_check import marks
from gpu_check.marks import FAILED, LEFT_OUT, MISSED, NOTE, PASSED
from gpu_check.processes import DEATH_SECONDS, Program, capture

NOT_RUN = "NOT RUN"
STATUS_SECONDS = 10
# What it takes at most to examine a job that hangs, and to end it.
CLEAN_UP_SECONDS = STATUS_SECONDS + DEATH_SECONDS + 2
# A job in which a rank has failed gets this long to end by itself.
FAILURE_SECONDS = 10


class Part(NamedTuple):
    name: str
    function: str  # Every rank calls it.
    seconds: float
    # A fatal part destroys the last rank, and the others must pass. Nothing can follow it.
    is_fatal: bool = False
    expects: tuple = ()  # Phrases that the output of a fatal part must have.


class Job(NamedTuple):
    name: str
    size: int
    start: Part  # It joins the job, and is reported only if it fails.
    parts: tuple
    launcher_words: tuple = ()  # Options, and then NAME=VALUE words. {scratch} is a new folder.
    rank_options: tuple = ()
    expects: tuple = ()  # Phrases that the output must have, and must not have.
    forbids: tuple = ()
    is_optional: bool = False  # It is no fault if the budget leaves no time for it.


class Outcome(NamedTuple):
    part: str
    job: str
    verdict: str
    reason: str = ""
    seconds: float = 0
    notes: tuple = ()


EXIT = Part("exit", "", 20)


class Runner:
    def __init__(self, launcher, environment, scratch, logs, deadline, patience=1):
        """No part goes on after `deadline`. `patience` multiplies the limits of the parts."""
        self.launcher, self.environment, self.scratch = launcher, environment, scratch
        self.logs, self.deadline, self.patience = logs, deadline, patience
        self.outcomes = []

    def run(self, jobs):
        waiting = collections.deque(jobs)
        while waiting:
            job = waiting.popleft()
            if time.monotonic() >= self.deadline:
                verdict = LEFT_OUT if job.is_optional else NOT_RUN
                for part in job.parts:
                    self.record(Outcome(part.name, job.name, verdict, "the budget is used up"))
                continue
            launch = Launch(self, job)
            rest = job._replace(parts=launch.run())
            # Whatever made one part hang may do so to the next, so other jobs get their turn first.
            if rest.parts:
                waiting.insert(len(waiting) if launch.has_hung else 0, rest)

    def record(self, outcome):
        self.outcomes.append(outcome)
        verdict = ": ".join(filter(None, (outcome.verdict, outcome.reason)))
        self.logs.say(f"{outcome.part:18}{outcome.job:26}{outcome.seconds:4.0f} s  {verdict}")
        for note in outcome.notes:
            self.logs.say(f"    {note}")


class Launch:
    """One run of horovodrun. It lasts until the last part of the job, or the first that fails."""

    def __init__(self, runner, job):
        self.runner, self.job, self.logs = runner, job, runner.logs
        self.has_hung = False
        self._began = time.monotonic()
        self._marks = []
        self._phrases = {*job.expects, *job.forbids, *job.parts[-1].expects}
        self._seen = set()
        self._launcher_said = ""

    def run(self):
        """Returns the parts that another launch must take over."""
        job = self.job
        scratch = tempfile.mkdtemp(dir=self.runner.scratch)
        command = [
            *(self.runner.launcher, f"-np={job.size}"),
            *(each.replace("{scratch}", scratch) for each in job.launcher_words),
            *(f"GPU_CHECK_SCRATCH={scratch}", sys.executable, "-m", "gpu_check.rank"),
            *(*job.rank_options, *(part.function for part in (job.start, *job.parts))),
        ]
        with self.logs.section(f"{job.name}: {', '.join(part.name for part in job.parts)}"):
            self.logs.write(f"$ {shlex.join(command)}")
            with Program(command, self.runner.environment, self._on_line) as self._program:
                return self._follow_parts()

    def _follow_parts(self):
        job, record = self.job, self.runner.record
        if (outcome := self._follow(job.start)).verdict != PASSED:
            record(outcome)
            for part in job.parts:
                record(Outcome(part.name, job.name, outcome.verdict, "the job did not start"))
            return ()
        rest, has_run = job.parts, False
        while rest:
            part, rest = rest[0], rest[1:]
            record(outcome := self._follow(part))
            has_run |= outcome.verdict in (PASSED, MISSED)
            if outcome.verdict == FAILED or self.has_hung or part.is_fatal:
                break
        else:
            if (outcome := self._follow(EXIT)).verdict != PASSED:
                record(outcome)
        faults = [f"the output has '{each}'" for each in job.forbids if each in self._seen]
        if has_run and (faults := faults + self._find_missing(job.expects)):
            record(Outcome("route", job.name, FAILED, "; ".join(faults)))
        return rest

    def _on_line(self, line):
        self.logs.write(f"{time.monotonic() - self._began:7.2f} {line}")
        self._seen.update(phrase for phrase in self._phrases if phrase in line)
        if line.startswith("horovodrun:"):
            self._launcher_said = line
        if mark := marks.PATTERN.match(line):
            self._marks.append(mark)
        return mark

    def _follow(self, part):
        began = time.monotonic()
        limit = part.seconds * self.runner.patience
        verdict, reason = self._await_verdict(part, began + limit)
        if verdict is None:
            self._examine_hang()
            verdict, reason = FAILED, f"it did not end within {limit:.0f} s"
            if self.runner.deadline < began + limit:
                verdict = LEFT_OUT if self.job.is_optional else NOT_RUN
                reason = "the budget ran out before it ended"
        notes = tuple(mark["text"] for mark in self._find(part, NOTE))
        self.logs.write(f"---- {part.name}: {verdict} {reason}")
        return Outcome(part.name, self.job.name, verdict, reason, time.monotonic() - began, notes)

    def _await_verdict(self, part, deadline):
        """The verdict is None if the time runs out."""
        deadline = min(deadline, self.runner.deadline)
        ends_job = part.is_fatal or part is EXIT
        while True:
            # This is read first, since all marks have arrived once the job has ended.
            has_ended, now = self._program.has_ended, time.monotonic()
            workers = {mark["worker"] for mark in self._find(part, PASSED, LEFT_OUT)}
            is_done = part is EXIT or len(workers) >= self.job.size - part.is_fatal
            if failures := self._find(part, FAILED):
                deadline = min(deadline, now + FAILURE_SECONDS)
                if has_ended or now >= deadline:
                    return FAILED, failures[0]["text"]
            elif is_done and (has_ended or not ends_job):
                return self._judge_end(part) if ends_job else self._judge(part)
            elif has_ended:
                return FAILED, self._describe_end()
            elif now >= deadline:
                return None, ""
            self._program.wait(deadline - now)

    def _judge(self, part):
        if reasons := self._find(part, LEFT_OUT):
            return LEFT_OUT, reasons[0]["text"]
        if misses := self._find(part, MISSED):
            return MISSED, "; ".join(mark["text"] for mark in misses)
        return PASSED, ""

    def _judge_end(self, part):
        if (self._program.process.returncode != 0) != part.is_fatal:
            return FAILED, self._describe_end()
        faults = self._find_missing(part.expects)
        return FAILED if faults else PASSED, "; ".join(faults)

    def _describe_end(self):
        status = self._program.process.returncode
        return f"the job ended with status {status}. {self._launcher_said}".strip()

    def _find(self, part, *kinds):
        own = (mark for mark in self._marks[:] if mark["function"] == part.function)
        return [mark for mark in own if mark["kind"] in kinds]

    def _find_missing(self, phrases):
        return [f"the output lacks '{each}'" for each in phrases if each not in self._seen]

    def _examine_hang(self):
        self.has_hung = True
        pid = self._program.process.pid
        command = [self.runner.launcher, "--status", "--stacks", f"--pid={pid}"]
        self.logs.write(f"$ {shlex.join(command)}")
        status = capture(command, self.runner.environment, STATUS_SECONDS)
        for line in (*status.splitlines(), *self._program.describe_threads()):
            self.logs.write(line)
