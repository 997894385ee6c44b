"""What the registry, its posts and its shells say to each other."""

from __future__ import annotations

import enum
import pickle

from horovod.runner.channel import PICKLE_PROTOCOL

# A post tells its agent, and so its ranks, what differs from host to host.
LAUNCHER_VARIABLE = "HOROVOD_POST_LAUNCHER"
PYTHON_VARIABLE = "HOROVOD_POST_PYTHON"
PATH_VARIABLE = "HOROVOD_POST_PATH"
DIRECTORY_VARIABLE = "HOROVOD_POST_DIRECTORY"

CHUNK_BYTES = 1 << 16


class Role(enum.IntEnum):
    """A connection's first message starts with one. Its details follow."""

    POST = 0  # Its name, and whatever the driver wants to know. It then gets `Order`s.
    SHELL = 1  # A post's name, and a command. It then sends input, ending with an empty message.
    COMMAND = 2  # The number of an order to run. It then sends `Report`s, which go to that shell.


class Order(enum.IntEnum):
    """For a post."""

    RUN = 0  # A number, and a command.
    LEAVE = 1  # The reason, which is empty if the job is over.


class Report(enum.IntEnum):
    """From a command. The streams have the numbers of their descriptors."""

    EXIT = 0  # Its status.
    STDOUT = 1  # Bytes.
    STDERR = 2


def encode(kind: enum.IntEnum, *details: object) -> bytes:
    """Return a message, which `pickle.loads` makes a tuple of again."""
    return pickle.dumps((int(kind), *details), PICKLE_PROTOCOL)
