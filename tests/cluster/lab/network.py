"""Switches and cables. They are in a namespace of their own, so no packet leaves the cluster."""

from __future__ import annotations

import contextlib
import subprocess
import sys
from pathlib import Path
from typing import Iterator, Sequence

from lab.host import Host

# With packets this large, the delay line keeps up with several Gbit/s.
JUMBO_MTU = 32_000
# Flows are hashed to this many classes. Two flows in one class share its cap.
_FLOW_CLASSES = 512


def address_of(number: int, network: int = 0, ipv6: bool = False) -> str:
    """Return the address of host h<number>."""
    return f"fd0{network}::{number}" if ipv6 else f"10.77.{network}.{number}"


class Switches:
    def __init__(self) -> None:
        self._count = 0
        self._holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert self._holder.stdout is not None
        if not self._holder.stdout.readline():
            raise RuntimeError("this machine allows no network namespaces")

    def connect(self, hosts: Sequence[Host], names: Sequence[str], ipv6: bool) -> int:
        """Join the hosts by a new switch, through interfaces of these names. Return its number."""
        network, self._count = self._count, self._count + 1
        commands = [f"link add switch{network} up type bridge mcast_snooping 0"]
        for host, name in zip(hosts, names):
            port = f"{host.name}-{network}"
            commands += [
                f"link add {port} type veth peer name {name} netns {host.pid}",
                f"link set {port} addrgenmode none master switch{network} up",
            ]
        _configure(self._holder.pid, commands)
        for host, name in zip(hosts, names):
            address = address_of(int(host.name[1:]), network, ipv6)
            prefix = "64 nodad" if ipv6 else "24"
            _configure(
                host.pid, [f"address add {address}/{prefix} dev {name}", f"link set {name} up"]
            )
        return network

    def shut_down(self) -> None:
        self._holder.communicate()


@contextlib.contextmanager
def delayed_link(one: Host, other: Host, seconds: float, mtu: int = 1500) -> Iterator[None]:
    """Join two hosts that are not wired. Each packet takes this long, either way."""
    line = [sys.executable, Path(__file__).with_name("delay_line.py"), seconds, one.pid, other.pid]
    with subprocess.Popen(
        [*map(str, line)], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as cable:
        if cable.stdout is None or not cable.stdout.readline():
            raise RuntimeError("this machine allows no TAP devices")
        for host in (one, other):
            address = address_of(int(host.name[1:]))
            commands = [f"address add {address}/24 dev eth0", f"link set eth0 mtu {mtu} up"]
            _configure(host.pid, commands)
        yield


def limit_rate(host: Host, rate: str) -> None:
    """Let the host send no faster than `rate`, such as "1gbit"."""
    host.administer(f"tc qdisc replace dev eth0 root tbf rate {rate} burst 256kb latency 20ms")


def limit_flows(host: Host, rate: str, flow_rate: str) -> None:
    """Like `limit_rate`, but each TCP connection also gets at most `flow_rate`, as in a cloud."""
    shared = f"htb rate {rate} burst 256kb cburst 256kb quantum 65536"
    capped = f"htb rate 1mbit ceil {flow_rate} cburst 128kb quantum 65536"
    first = 0x10
    commands = [
        f"qdisc replace dev eth0 root handle 1: htb default {first:x}",
        f"class add dev eth0 parent 1: classid 1:1 {shared}",
        *(
            f"class add dev eth0 parent 1:1 classid 1:{number:x} {capped}"
            for number in range(first, first + _FLOW_CLASSES)
        ),
    ]
    _configure(host.pid, commands, program="tc")
    # A packet's priority names its class. Not every kernel has fq, which could cap flows alone.
    choice = f"jhash tcp sport . tcp dport mod {_FLOW_CLASSES} offset {0x10000 + first}"
    _filter(
        host,
        "add table inet flows",
        "add chain inet flows departures { type filter hook postrouting priority 0; }",
        f"add rule inet flows departures meta priority set {choice}",
    )


def cut(sender: Host, receiver: Host, only: str = "", is_reported: bool = False) -> None:
    """Lose the packets that go this way on the first network, or `only` those that match in nft.

    If the cut `is_reported`, the sender is told that the host is unreachable, as by a router.
    """
    source = address_of(int(sender.name[1:]))
    verdict = "reject with icmp type host-unreachable" if is_reported else "drop"
    _filter(
        receiver,
        "add table ip cuts",
        "add chain ip cuts arrivals { type filter hook prerouting priority 0; }",
        f"add rule ip cuts arrivals ip saddr {source} {only} {verdict}",
    )


def unplug(host: Host) -> None:
    _configure(host.pid, ["link set eth0 down"])


def mend(host: Host) -> None:
    """Undo `unplug`, and every `cut` of which this host is the receiver."""
    _filter(host, "add table ip cuts", "delete table ip cuts")
    _configure(host.pid, ["link set eth0 up"])


def _filter(host: Host, *commands: str) -> None:
    nft = ["nsenter", f"--target={host.pid}", "--net", "nft", "; ".join(commands)]
    subprocess.run(nft, check=True)


def _configure(pid: int, commands: Sequence[str], program: str = "ip") -> None:
    batch = ["nsenter", f"--target={pid}", "--net", program, "-batch", "-"]
    subprocess.run(batch, input="\n".join(commands), text=True, check=True)
