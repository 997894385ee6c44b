"""What the coordinator tells the driver."""

from __future__ import annotations

from typing import NamedTuple, Union


class Arrived(NamedTuple):
    """horovodrun has started a proxy, and so wants a rank with these variables."""

    proxy: int
    variables: dict[str, str]


class Left(NamedTuple):
    """That proxy has ended, by its own doing or by horovodrun's."""

    proxy: int


class Logged(NamedTuple):
    """A worker has called `ray_logger.log`."""

    pickled: bytes  # The coordinator has no reason to import what is in it.


class Unreachable(NamedTuple):
    """A node cannot run horovodrun's agent."""

    message: str


class Ended(NamedTuple):
    """horovodrun has."""

    status: int
    last_errors: str


Event = Union[Arrived, Left, Logged, Unreachable, Ended]
