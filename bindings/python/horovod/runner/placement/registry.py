"""The driver's side: knows the posts, and connects horovodrun's remote shells to them."""

from __future__ import annotations

import contextlib
import itertools
import pickle
import threading
from dataclasses import dataclass, field
from typing import Any, Callable

from horovod.runner.channel import Channel
from horovod.runner.listener import Listener
from horovod.runner.placement.messages import Order, Role, encode


@dataclass
class _Post:
    channel: Channel
    details: Any
    is_gone: bool = False
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def order(self, kind: Order, *details: object) -> None:
        with self._lock, contextlib.suppress(OSError):  # Its own thread sees that it is gone.
            self.channel.send(encode(kind, *details))


@dataclass
class _Call:
    shell: Channel
    command: Channel | None = None
    directions: int = 2  # Those that are still being relayed.


class Registry:
    """Serves from threads until it is closed, which sends all posts away.

    Args:
        addresses: Those of this machine.
        post_count: About how many will come at once.
        on_change: Gets `posts` whenever one has come or gone, in the order of those events.
        on_command_end: Gets the name of a post whose agent has ended.
    """

    def __init__(
        self,
        addresses: str,
        post_count: int,
        on_change: Callable[[dict[str, Any]], object] = lambda posts: None,
        on_command_end: Callable[[str], object] = lambda name: None,
    ) -> None:
        self._on_change, self._on_command_end = on_change, on_command_end
        self._changed = threading.Condition()
        self._posts: dict[str, _Post] = {}
        self._calls: dict[int, _Call] = {}
        self._numbers = itertools.count()
        self._is_closed = False
        self._listener = Listener(self._answer, 3 * post_count, addresses)
        self.ticket = self._listener.ticket

    def posts(self) -> dict[str, Any]:
        """Return the details of the live posts by their names, oldest first."""
        with self._changed:
            return {name: post.details for name, post in self._posts.items()}

    def dismiss(self, name: str, reason: str) -> None:
        """Have that post, if it is still there, raise a RuntimeError with the reason."""
        with self._changed:
            post = self._posts.get(name)
        if post is not None:
            post.order(Order.LEAVE, reason)

    def close(self) -> None:
        """Have every post return."""
        with self._changed:
            self._is_closed = True
            posts = list(self._posts.values())
            self._changed.notify_all()
        for post in posts:
            post.order(Order.LEAVE, "")
        self._listener.close()

    def _answer(self, channel: Channel, greeting: bytes) -> None:
        role, *details = pickle.loads(greeting)
        if role == Role.POST:
            self._serve_post(channel, *details)
        elif role == Role.SHELL:
            self._serve_shell(channel, *details)
        else:
            self._serve_command(channel, *details)

    def _serve_post(self, channel: Channel, name: str, details: object) -> None:
        post = _Post(channel, details)
        with self._changed:
            if self._is_closed:
                return post.order(Order.LEAVE, "")
            replaced = self._posts.pop(name, None)
            self._posts[name] = post
            self._on_change(self.posts())
        if replaced is not None:
            replaced.order(Order.LEAVE, f"another process stands for {name} now")
        with contextlib.suppress(OSError):
            channel.receive()  # It says no more, so this waits for its end.
        with self._changed:
            post.is_gone = True
            if self._posts.get(name) is post:
                del self._posts[name]
                self._on_change(self.posts())
            self._changed.notify_all()
        return None

    def _serve_shell(self, channel: Channel, name: str, command: list[str]) -> None:
        call, number = _Call(channel), next(self._numbers)
        with self._changed:
            post = self._posts.get(name)
            if post is None:
                return
            self._calls[number] = call
        post.order(Order.RUN, number, command)
        with self._changed:
            self._changed.wait_for(lambda: call.command or post.is_gone or self._is_closed)
            del self._calls[number]
        if call.command is not None:
            self._relay(call, channel, call.command)
            self._on_command_end(name)

    def _serve_command(self, channel: Channel, number: int) -> None:
        with self._changed:
            call = self._calls.get(number)
            if call is None:
                return
            call.command = channel
            self._changed.notify_all()
        self._relay(call, channel, call.shell)

    def _relay(self, call: _Call, source: Channel, sink: Channel) -> None:
        """Copy one direction. Return when the other has ended too, since both use both sockets."""
        with contextlib.suppress(OSError):
            while True:
                message = source.receive()
                # What the other side has said before it left must still get through.
                with contextlib.suppress(OSError):
                    sink.send(message)
        sink.hang_up()
        with self._changed:
            call.directions -= 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: call.directions == 0)
