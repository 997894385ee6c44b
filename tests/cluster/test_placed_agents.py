"""Agents that run in placed processes, without Ray or Spark."""

LATE_RELAY = """
import contextlib, sys, time
from horovod.runner.placement import Agent, PlacedJob, host_environment, relay

def run_agent(host, command, shell):
    with contextlib.closing(Agent(command, host_environment())) as agent:
        time.sleep(1.5)  # An agent waits one second for its first byte.
        relay(shell, agent)

with PlacedJob(run_agent, None) as job:
    launcher = job.launcher(["--verbose", "--num-proc=1", job.fixed_hosts({"node": 1})])
    sys.exit(launcher.run(["true"], {})[0])
"""


def test_an_agent_keeps_to_its_stdin_when_the_relay_starts_late(two_hosts):
    result = two_hosts[0].run("python", "-c", LATE_RELAY)
    assert result.returncode == 0, result.stderr
    assert "rank 0 on node exited with status 0" in result.stdout
    assert "called back" not in result.stdout
