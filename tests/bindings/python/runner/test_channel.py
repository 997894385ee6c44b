"""The connections between a driver and the processes of its job."""

import contextlib
import os
import queue
import resource
import socket
import subprocess
import sys
import threading

import pytest
from launcher_harness import HANG_GUARD

from horovod.runner.channel import LOOPBACK, Server


@pytest.fixture
def echo_server():
    """A server that returns each client's first message, and the queue of those messages."""
    messages = queue.SimpleQueue()

    def echo(channel, message):
        messages.put(message)
        channel.send(message)

    with contextlib.closing(Server(echo, LOOPBACK)) as server:
        yield server.address, messages


def ask(address, message):
    with contextlib.closing(address.connect()) as channel:
        channel.send(message)
        return channel.receive()


def test_the_server_serves_only_those_who_know_the_secret(echo_server):
    address, messages = echo_server
    with socket.create_connection((LOOPBACK, address.port)):
        with pytest.raises(ConnectionError, match="cannot reach the job's driver"):
            ask(address._replace(secret="a guess"), "from a stranger")
        assert ask(address, (0, b"result", "")) == (0, b"result", "")
    assert messages.get_nowait() == (0, b"result", "")
    assert messages.empty()


def test_silent_strangers_keep_no_rank_from_the_server(echo_server):
    address, _ = echo_server
    with contextlib.ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(socket.create_connection((LOOPBACK, address.port)))
        assert ask(address, b"call") == b"call"


def test_a_large_message_crosses_unchanged(echo_server):
    message = os.urandom(30_000_000)
    assert ask(echo_server[0], message) == message


def test_what_was_sent_before_the_server_closed_still_arrives():
    has_sent = threading.Event()

    def send_and_wait(channel, size):
        channel.send(b"x" * size)
        has_sent.set()
        channel.receive()

    with contextlib.closing(Server(send_and_wait, LOOPBACK)) as server:
        channel = server.address.connect()
        channel.send(100_000)
        assert has_sent.wait(HANG_GUARD)
    with contextlib.closing(channel):
        assert channel.receive() == b"x" * 100_000
        with pytest.raises(ConnectionError):
            channel.receive()


CLIENT = """
from horovod.runner.channel import Address
input()
channel = Address.take_from_environment().connect()
channel.send("again")
print(channel.receive())
"""


def test_a_client_dials_again_if_the_server_was_out_of_descriptors(monkeypatch, request):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    request.addfinalizer(lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limits))
    receive, passed = socket.socket.recvmsg, []

    def receive_and_end_the_shortage(link, *arguments):
        message = receive(link, *arguments)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        passed.append(len(message[1]))
        return message

    monkeypatch.setattr(socket.socket, "recvmsg", receive_and_end_the_shortage)
    address, _ = request.getfixturevalue("echo_server")
    with subprocess.Popen(
        [sys.executable, "-c", CLIENT],
        env={**os.environ, **address.variables()},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as client:
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        assert client.communicate("\n", timeout=HANG_GUARD)[0] == "again\n"
    assert passed == [0, 1]
