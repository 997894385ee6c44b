"""Brings up a cluster, and runs a command or a shell on its first host, as a normal user."""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys

from lab import CHECKOUT, Cluster
from lab.slurm import start_slurm

MAX_HOSTS = 250


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/cluster", description=__doc__)
    parser.add_argument("--hosts", type=int, default=3, help="h1, h2, ...; default: %(default)s")
    parser.add_argument("--slurm", action="store_true", help="run Slurm on them")
    parser.add_argument("--ipv6", action="store_true", help="give them IPv6 addresses only")
    parser.add_argument("--private-homes", action="store_true", help="share no writable directory")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="default: bash")
    args = parser.parse_args()
    if not 1 <= args.hosts <= MAX_HOSTS:
        parser.error(f"--hosts must be between 1 and {MAX_HOSTS}")

    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    with Cluster(args.hosts, ipv6=args.ipv6, shared_home=not args.private_homes) as cluster:
        if args.slurm:
            start_slurm(cluster.hosts)
        terminal = {"TERM": os.environ.get("TERM", "dumb")}
        program = cluster.hosts[0].command(*command or ["bash"], cwd=CHECKOUT, variables=terminal)
        signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the command.
        return subprocess.run(**program, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
