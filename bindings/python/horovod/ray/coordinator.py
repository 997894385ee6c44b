"""The coordinator: the actor that runs a job's horovodrun, and the events that it reports.

It is an actor because the nodes cannot reach a driver that uses Ray Client. horovodrun's agent on
each node runs in an `AgentHost`, an actor that takes no CPU. The agent's ranks are proxies (see
`horovod.runner.proxy`). The driver gives each proxy's environment to a worker actor, and makes the
proxy exit when that worker does.
"""

from __future__ import annotations

import contextlib
import itertools
import queue
import threading
from typing import Any, Iterable, NamedTuple, Union

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from horovod.runner import RankError, pickling, proxy
from horovod.runner.channel import Channel, Server
from horovod.runner.launcher import Launcher
from horovod.runner.placement import Agent, PlacedJob, host_environment, python_on_host, relay
from horovod.runner.util.threads import in_thread

_THREADS = 4  # For each of our actors. One of them blocks in `poll`, or in `receive`.
_CLOSING_SECONDS = 30
_EXIT_SECONDS = 10
# Not with -m, under which the proxy's classes would differ from those of the orders it receives.
_PROXY = f"import sys, {proxy.__name__} as proxy; sys.exit(proxy.main())"


class ProxyStarted(NamedTuple):
    """horovodrun has started a proxy, and so needs a worker with these variables."""

    proxy: int
    variables: dict[str, str]


class ProxyExited(NamedTuple):
    """A proxy has exited, or horovodrun has killed it."""

    proxy: int


class Logged(NamedTuple):
    """A worker has called `ray_logger.log`."""

    pickled: bytes  # Pickled, so that the coordinator need not import its classes.


class Unreachable(NamedTuple):
    """A node cannot run horovodrun's agent."""

    message: str


class JobEnded(NamedTuple):
    """horovodrun has exited."""

    status: int
    last_errors: str


Event = Union[ProxyStarted, ProxyExited, Logged, Unreachable, JobEnded]


class CoordinatorClient:
    """Starts a `Coordinator` on the driver's node, which the job needs anyway, and calls it."""

    def __init__(self) -> None:
        self.actor = _start_actor(Coordinator, ray.get_runtime_context().get_node_id())

    def call(self, method: str, *args: object) -> Any:
        """Call a method of the coordinator, and wait for it."""
        return self.fetch(getattr(self.actor, method).remote(*args))

    @staticmethod
    def fetch(reference: Any) -> Any:
        """Return the result of a coordinator's call, or raise its original exception."""
        try:
            return ray.get(reference)
        except RayTaskError as error:
            raise error.cause from None
        except RayError as error:
            raise RankError(f"the actor that runs horovodrun is lost: {error}") from error

    def put(self, entry: object) -> None:
        """Send an entry of a worker's `ray_logger`. It waits, so that none is lost at the end."""
        self.call("report", Logged(pickling.dumps(entry)))

    def close(self, is_orderly: bool = False) -> None:
        """End horovodrun and all that it has started."""
        with contextlib.suppress(RayError):
            ray.get(self.actor.close.remote(is_orderly), timeout=_CLOSING_SECONDS)
        ray.kill(self.actor)


class Coordinator:
    """Its methods may run concurrently. Call `open` first."""

    def __init__(self) -> None:
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._slots: dict[str, int] = {}
        self._agent_hosts: dict[str, Any] = {}  # By node id.
        self._starting: dict[str, Any] = {}  # The ObjectRefs that tell when those are ready.
        self._proxies: dict[int, Channel] = {}
        self._numbers = itertools.count()
        self._is_orderly = False
        self._resources = contextlib.ExitStack()

    def open(self, interfaces: Iterable[str] | None) -> None:
        """Prepare the remote shell, and listen for proxies."""
        self._placed = self._resources.enter_context(PlacedJob(self._run_agent, interfaces))
        self._server = Server(self._serve_proxy, self._placed.addresses)
        self._resources.callback(self._server.close)

    def offer(self, slots: dict[str, int], seconds: float = 0) -> list[str]:
        """Set the nodes that the job may use, by id. Return those that are not ready in time."""
        self._slots = slots
        for node in slots.keys() - self._agent_hosts.keys():
            host = self._agent_hosts[node] = _start_actor(AgentHost, node, max_restarts=-1)
            self._starting[node] = host.check.remote()
        checks = list(self._starting.values())
        done = ray.wait(checks, num_returns=len(checks), timeout=seconds)[0] if checks else []
        for node in [node for node, check in self._starting.items() if check in done]:
            try:
                ray.get(self._starting.pop(node))
            except RayError as error:
                del self._agent_hosts[node]  # The next offer tries again.
                reason = getattr(error, "cause", None) or error
                self.report(Unreachable(f"Ray's node {node} is of no use to the job: {reason}"))
        ready = self._agent_hosts.keys() - self._starting.keys()
        self._placed.offer({node: count for node, count in slots.items() if node in ready})
        return [node for node in slots if node not in ready]

    def launch(self, options: list[str], variables: dict[str, str], is_elastic: bool) -> None:
        """Start horovodrun on the offered nodes."""
        placed = self._placed
        hosts = placed.offered_hosts() if is_elastic else placed.fixed_hosts(self._slots)
        settings = {name: text for name, text in variables.items() if name.startswith("HOROVOD_")}
        # Turn off the MPI world, since an agent serves it only to its own descendants.
        launcher = placed.launcher([*options, hosts], {**settings, "HOROVOD_MPI_WORLD": "0"})
        launcher.ask_addresses()  # It checks the options.
        thread = in_thread(self._run, (launcher,))
        self._resources.callback(self._end, launcher, thread)

    def poll(self, seconds: float) -> list[Event]:
        """Return the new events. If there are none, wait up to `seconds` for one."""
        events = []
        with contextlib.suppress(queue.Empty):
            events.append(self._events.get(timeout=seconds))
            for _ in range(self._events.qsize()):
                events.append(self._events.get_nowait())
        return events

    def report(self, event: Event) -> None:
        """Queue an event for the driver."""
        self._events.put(event)

    def tell(self, orders: dict[int, proxy.Watch | proxy.Exit]) -> None:
        """Send orders to proxies, by their numbers. Those that have exited are skipped."""
        for number, order in orders.items():
            with contextlib.suppress(KeyError, OSError):
                self._proxies[number].send(order)

    def close(self, is_orderly: bool) -> None:
        """End the job. With `is_orderly` the proxies exit first, so horovodrun reports no error."""
        self._is_orderly = is_orderly
        self._resources.close()

    def _run(self, launcher: Launcher) -> None:
        command = [*python_on_host(), "-c", _PROXY]
        try:
            self._events.put(JobEnded(*launcher.run(command, self._server.address.variables())))
        except Exception as error:
            self._events.put(JobEnded(1, f"cannot run horovodrun: {error}"))

    def _end(self, launcher: Launcher, thread: threading.Thread) -> None:
        if self._is_orderly:
            self.tell(dict.fromkeys(self._proxies.copy(), proxy.Exit(0)))
            thread.join(_EXIT_SECONDS)
        launcher.stop()
        thread.join(_EXIT_SECONDS)

    def _run_agent(self, node: str, command: list[str], shell: Channel) -> None:
        agent = _RemoteAgent(self._agent_hosts[node], next(self._numbers))
        agent.call("start", command)
        relay(shell, agent)

    def _serve_proxy(self, channel: Channel, variables: dict[str, str]) -> None:
        number = next(self._numbers)
        self._proxies[number] = channel
        self.report(ProxyStarted(number, variables))
        with contextlib.suppress(OSError):
            channel.receive()  # A proxy sends nothing more, so this waits for it to exit.
        del self._proxies[number]
        self.report(ProxyExited(number))


class AgentHost:
    """The actor that runs horovodrun's agents on one node. An elastic job may start several."""

    def __init__(self) -> None:
        self._agents: dict[int, Agent] = {}

    def check(self) -> None:
        """Raise if Roundel is not installed properly on this node."""
        host_environment()

    def start(self, number: int, command: list[str]) -> None:
        """Start an agent."""
        self._agents[number] = Agent(command, host_environment())

    def send(self, number: int, data: bytes) -> None:
        """Write to an agent's stdin."""
        self._agents[number].send(data)

    def receive(self, number: int) -> bytes:
        """Read from an agent's stdout, and clean up when that ends."""
        with contextlib.suppress(OSError):
            if data := self._agents[number].receive():
                return data
        self._agents.pop(number).close()
        return b""


class _RemoteAgent:
    """The `Stream` of an agent in an `AgentHost`."""

    def __init__(self, host: Any, number: int) -> None:
        self._host, self._number = host, number

    def send(self, data: bytes) -> None:
        self.call("send", data)

    def receive(self) -> bytes:
        return bytes(self.call("receive"))

    def call(self, method: str, *args: object) -> Any:
        try:
            return ray.get(getattr(self._host, method).remote(self._number, *args))
        except RayError as error:
            raise ConnectionError(str(error)) from error


def _start_actor(cls: type, node: str, **options: Any) -> Any:
    # With a soft affinity, Ray would put an actor that takes no resources on a random node.
    strategy = NodeAffinitySchedulingStrategy(node, soft=False)
    options.update(num_cpus=0, max_concurrency=_THREADS, scheduling_strategy=strategy)
    return ray.remote(**options)(cls).remote()
