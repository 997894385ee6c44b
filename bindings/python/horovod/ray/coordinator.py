"""The actor that runs a job's horovodrun. A driver that uses Ray Client is out of the nodes' reach.

Each node gets a post, which is a task that takes no CPU. horovodrun's ranks there are proxies: the
driver gives their variables to its actors, and has them end when those do.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import pickle
import queue
import threading
from concurrent.futures import Future
from typing import Iterable

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from horovod.ray.events import Arrived, Ended, Event, Left, Unreachable
from horovod.runner.channel import PICKLE_PROTOCOL, Channel
from horovod.runner.launcher_process import Launcher
from horovod.runner.listener import Listener
from horovod.runner.placement import post, proxy
from horovod.runner.placement.job import PlacedJob, python_of_post

_PARTING_SECONDS = 10
# With -m, the proxy's orders would be of other classes than its own.
_PROXY = f"import sys, {proxy.__name__} as proxy; sys.exit(proxy.main())"


class Coordinator:
    """Its methods may run at once. `open` comes first."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._wanted: dict[str, int] = {}
        self._sent: set[str] = set()  # The nodes whose post has been submitted, and has not ended.
        self._seated: set[str] = set()
        self._proxies: dict[int, Channel] = {}
        self._numbers = itertools.count()
        self._is_orderly = False
        self._resources = contextlib.ExitStack()

    def open(self, rank_count: int, interfaces: Iterable[str] | None) -> None:
        """Listen for posts and proxies."""
        self._placed = PlacedJob(rank_count, interfaces, on_change=self._note_posts)
        self._resources.push(self._placed)
        addresses = self._placed.registry.ticket.addresses
        self._listener = Listener(self._serve_proxy, rank_count, addresses)
        self._resources.callback(self._listener.close)

    def offer(self, slots: dict[str, int]) -> None:
        """Say which nodes the job may use from now on, by their ids."""
        with self._changed:
            self._wanted = slots
            self._publish()
            new = [node for node in slots if node not in self._sent]
            self._sent.update(new)
        for node in new:
            strategy = NodeAffinitySchedulingStrategy(node, soft=False)
            task = _serve_as_post.options(scheduling_strategy=strategy)
            future = task.remote(self._placed.registry.ticket, node).future()
            future.add_done_callback(functools.partial(self._note_end_of_post, node))

    def await_posts(self, seconds: float) -> list[str]:
        """Return the offered nodes that have no post, once all have answered or failed."""
        with self._changed:
            self._changed.wait_for(lambda: self._sent <= self._seated, seconds)
            return [node for node in self._wanted if node not in self._seated]

    def launch(self, options: list[str], variables: dict[str, str], is_elastic: bool) -> None:
        """Start horovodrun on the offered nodes."""
        placed = self._placed
        hosts = placed.offered_hosts() if is_elastic else placed.fixed_hosts(self._wanted)
        settings = {name: text for name, text in variables.items() if name.startswith("HOROVOD_")}
        # An agent serves MPI only to its own descendants.
        launcher = placed.launcher([*options, hosts], {**settings, "HOROVOD_MPI_WORLD": "0"})
        launcher.ask_addresses()  # It checks the options.
        thread = threading.Thread(target=self._run, args=(launcher,), daemon=True)
        thread.start()
        self._resources.callback(self._end, launcher, thread)

    def poll(self, seconds: float) -> list[Event]:
        """Return what has happened, and wait so long for the first of it."""
        events = []
        with contextlib.suppress(queue.Empty):
            events.append(self._events.get(timeout=seconds))
            for _ in range(self._events.qsize()):
                events.append(self._events.get_nowait())
        return events

    def report(self, event: Event) -> None:
        """Pass a worker's event on."""
        self._events.put(event)

    def tell(self, orders: dict[int, proxy.Watch | proxy.Exit]) -> None:
        """Send orders to proxies, by their numbers. Those that are gone need none."""
        with self._changed:
            for number, order in orders.items():
                with contextlib.suppress(KeyError, OSError):
                    self._proxies[number].send(pickle.dumps(order, PICKLE_PROTOCOL))

    def close(self, is_orderly: bool) -> None:
        """End the job. If `is_orderly`, all its ranks have arrived, and horovodrun says nothing."""
        self._is_orderly = is_orderly
        self._resources.close()

    def _run(self, launcher: Launcher) -> None:
        command = [*python_of_post(), "-c", _PROXY]
        try:
            self._events.put(Ended(*launcher.run(command, self._listener.ticket.variables())))
        except Exception as error:
            self._events.put(Ended(1, f"cannot run horovodrun: {error}"))

    def _end(self, launcher: Launcher, thread: threading.Thread) -> None:
        if self._is_orderly:
            with self._changed:
                self.tell(dict.fromkeys(self._proxies, proxy.Exit(0)))
            thread.join(_PARTING_SECONDS)
        launcher.stop()
        thread.join(_PARTING_SECONDS)

    def _serve_proxy(self, channel: Channel, variables: bytes) -> None:
        with self._changed:
            number = next(self._numbers)
            self._proxies[number] = channel
        self._events.put(Arrived(number, pickle.loads(variables)))
        with contextlib.suppress(OSError):
            channel.receive()  # It says no more, so this waits for its end.
        with self._changed:
            del self._proxies[number]
        self._events.put(Left(number))

    def _note_posts(self, posts: dict[str, object]) -> None:
        with self._changed:
            self._seated = set(posts)
            self._publish()
            self._changed.notify_all()

    def _note_end_of_post(self, node: str, future: Future[None]) -> None:
        if error := future.exception():
            reason = getattr(error, "cause", None) or error
            self._events.put(Unreachable(f"Ray's node {node} is of no use to the job: {reason}"))
        with self._changed:
            self._sent.discard(node)
            self._changed.notify_all()

    def _publish(self) -> None:
        self._placed.offer({node: n for node, n in self._wanted.items() if node in self._seated})


_serve_as_post = ray.remote(num_cpus=0, max_retries=0)(post.serve)
