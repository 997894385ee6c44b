"""Every fault: how to inject it, and what the launcher and the survivors must then report."""

from __future__ import annotations

import re
import signal
import time
from typing import Callable, NamedTuple

from lab.network import cut, unplug

from fault_injection.exits import signal_for
from fault_injection.job import SILENCE_LIMIT, Job, Worker, send_signal
from fault_injection.memory_limit import little_memory


class Fault(NamedTuple):
    """The texts are regular expressions, in which {rank} and {host} stand for the victim's."""

    inject: Callable[[Job, Worker], float]  # Returns the time at which the fault began.
    verdict: str
    error: str
    status: int = 1
    is_silent: bool = False
    takes_host: bool = False


def _signal(number: int) -> Callable[[Job, Worker], float]:
    def inject(job: Job, victim: Worker) -> float:
        pid = job.pid_of(victim)
        assert pid is not None, f"{victim} ended before it was harmed"
        start = time.monotonic()
        send_signal([pid], number)
        return start

    return inject


def _exhaust_memory(job: Job, victim: Worker) -> float:
    pid = job.pid_of(victim)
    assert pid is not None
    with little_memory(pid):
        return _signal(signal_for("use memory"))(job, victim)


def _signal_agent(number: int) -> Callable[[Job, Worker], float]:
    def inject(job: Job, victim: Worker) -> float:
        job.await_that(lambda: job.processes(victim.host, "hvd-keeper"), "the agent")
        # Take the oldest, since a child that it has just forked has the same name.
        agent = min(each.pid for each in job.processes(victim.host, "hvd-agent"))
        start = time.monotonic()
        send_signal([agent], number)
        return start

    return inject


def _unplug(job: Job, victim: Worker) -> float:
    start = time.monotonic()
    unplug(job.hosts[victim.host])
    return start


def _vanish(job: Job, victim: Worker) -> float:
    start = _unplug(job, victim)
    while processes := job.hosts[victim.host].processes():
        send_signal([each.pid for each in processes], signal.SIGKILL)
        time.sleep(0.01)
    return start


def _cut(outward: bool, inward: bool) -> Callable[[Job, Worker], float]:
    def inject(job: Job, victim: Worker) -> float:
        start, own = time.monotonic(), job.hosts[victim.host]
        for other in job.hosts.values():
            if outward and other is not own:
                cut(own, other)
            if inward and other is not own:
                cut(other, own)
        return start

    return inject


_RANK = "rank {rank} on {host}"
_SILENT = f"has not answered for {SILENCE_LIMIT} s"
_DOWN = f"{_SILENT}: the host is down, or the link to it is cut"
_KILLED = r"was killed by signal 9 \(SIGKILL\)"
_LEFT = (
    rf"Horovod has been shut down: ({_RANK} called shutdown\(\) or reached the end of .*"
    rf"|{_RANK} has left the job, [a-z ]+|.* The first to leave was {_RANK})"
)
_WITH_AGENT = r"rank \d+ on {host} was lost with its agent"


def _death(inject: Callable[[Job, Worker], float], how: str, status: int) -> Fault:
    return Fault(inject, f"{_RANK} {how}", f"{_RANK} {how}", status)


def _exit(ending: str, status: int, says_goodbye: bool) -> Fault:
    exited = f"{_RANK} exited with status {status}"
    verdict = exited if status else f"{exited} while others still needed it"
    error = f"({exited}|{_LEFT})" if says_goodbye else exited
    return Fault(_signal(signal_for(ending)), verdict, error, status or 1)


def _lost_host(inject: Callable[[Job, Worker], float]) -> Fault:
    verdict = f"{{host}}, with ranks? [-\\d, and]+, {_DOWN}"
    error = rf"rank \d+ on {{host}} is lost with its host, which {_DOWN}"
    return Fault(inject, verdict, error, is_silent=True, takes_host=True)


DEATHS = {
    "killed": _death(_signal(signal.SIGKILL), _KILLED, 137),
    "crashed": _death(_signal(signal_for("crash")), r"was killed by signal 11 \(SIGSEGV\)", 139),
    "exit 7": _exit("exit 7", 7, says_goodbye=True),
    "exit 0": _exit("exit 0", 0, says_goodbye=True),
    "_exit 0": _exit("_exit 0", 0, says_goodbye=False),
}
# The kernel counts such kills for the whole machine, so no other job may see a SIGKILL meanwhile.
OUT_OF_MEMORY = _death(_exhaust_memory, f"{_KILLED}, most likely because it ran out of memory", 137)
STOPPED = _death(
    _signal(signal.SIGSTOP), f"{_SILENT}: it has been stopped by a signal", 1
)._replace(is_silent=True)
AGENT_FAULTS = {
    "agent killed": Fault(
        _signal_agent(signal.SIGKILL),
        f"the agent on {{host}} failed: it( or its remote shell)? {_KILLED}",
        _WITH_AGENT,
        takes_host=True,
    ),
    "agent stopped": Fault(
        _signal_agent(signal.SIGSTOP),
        f"the agent on {{host}} failed: it {_SILENT}: it is stopped or frozen, .*",
        _WITH_AGENT,
        is_silent=True,
        takes_host=True,
    ),
}
HOST_FAULTS = {
    "host vanished": _lost_host(_vanish),
    "link down": _lost_host(_unplug),
    "cut outward": _lost_host(_cut(outward=True, inward=False)),
    "cut inward": _lost_host(_cut(outward=False, inward=True)),
    "cut both ways": _lost_host(_cut(outward=True, inward=True)),
}
FAULTS = {**DEATHS, "stopped": STOPPED, **AGENT_FAULTS, **HOST_FAULTS}

BROKEN_LINK = (
    r"the link between rank \d+ on h[23] and rank \d+ on h[23] has carried nothing "
    rf"for {SILENCE_LIMIT} s, though both are alive\. Check the network between these two hosts"
)
# A link that is cut before it carries a connection is found by whoever tries to make one.
# That rank's own error does not begin with its name.
NO_CONNECTION = (
    r"(rank \d+ on h[23] |this rank )?(failed during init: )?"
    r"cannot (talk to rank \d+ on|send to or receive from rank \d+ on|connect the hosts:) h[23]\b.*"
)


def cut_between_peers(job: Job, ways: str) -> float:
    """`ways` holds > for from h2 to h3, and < for back. Both still reach the launcher."""
    start, second, third = time.monotonic(), job.hosts["h2"], job.hosts["h3"]
    if ">" in ways:
        cut(second, third)
    if "<" in ways:
        cut(third, second)
    return start


def survivors_of(job: Job, fault: Fault, victim: Worker) -> list[int]:
    if fault.takes_host:
        return [rank for rank, host in enumerate(job.ranks) if host != victim.host]
    return [rank for rank in range(len(job.ranks)) if rank != victim.tag]


def check_blame(job: Job, fault: Fault, victim: Worker) -> None:
    """Wait for the end of a static job, and check all that it has said."""
    names = {"rank": victim.tag, "host": victim.host}
    status = job.await_end()
    check_verdict(job, fault.verdict.format(**names))
    check_errors(job, survivors_of(job, fault, victim), fault.error.format(**names))
    assert status == fault.status, f"the status is {status}"


def check_verdict(job: Job, pattern: str) -> None:
    last = "".join(job.log()[-1:])
    assert re.fullmatch(f"horovodrun: {pattern}", last), f"the last line is not: {pattern}"


def check_errors(job: Job, ranks: list[int], pattern: str) -> None:
    whole = f"(Horovod initialization failed: )?{pattern}(, so the job cannot form)?"
    for rank in ranks:
        error = job.errors().get(rank, "no error")
        assert re.fullmatch(whole, error), f"rank {rank} got: {error}\nand not: {pattern}"
