"""The step protocol, which keeps the optimizers of all ranks at the same step.

Each reduction of gradients has a *header*, which is one small allreduce. It carries each rank's
step counts, a fingerprint of its parameters, and a presence mask that says which parameters have a
gradient. So a gradient is never combined with that of another step or parameter, and a gradient
that no rank has can stay None.
"""

from __future__ import annotations

import array
import enum
import gc
import itertools
import threading
import time
import weakref
import zlib
from typing import Callable, Mapping, NamedTuple, Sequence

from horovod import _native
from horovod.common.exceptions import PermanentHorovodInternalError
from horovod.common.layout import rank
from horovod.common.life_cycle import count_shutdowns, is_elastic
from horovod.common.objects import allgather_object_in
from horovod.common.process_sets import ProcessSet, id_of
from horovod.common.reduce_ops import Max
from horovod.common.waiting import count_joins, synchronize

SCOPE = "gradients"

# A value is sent with the sender's rank in its low bits, so that the maximum also identifies a
# rank.
_RANK_BITS = 24
_RANK_MASK = (1 << _RANK_BITS) - 1
_PAIRS = 0, 2, 4, 6, 8  # Where a header has such a value, followed by its negative.
_LONGEST_LABEL = 200
# A blocked rank may only be waiting for another optimizer's header, which the other ranks then
# send. If it answers as blocked this many times in a row, and the others have sent no such header,
# the job is deadlocked. The pause between answers gives them time to send one.
_BLOCKED_ANSWERS, _PAUSE_SECONDS = 50, 0.02

_serials = itertools.count()
_last_token = 0
_agreeing: set[str] = set()
_live: weakref.WeakValueDictionary[int, StepProtocol] = weakref.WeakValueDictionary()


class OutOfStepError(PermanentHorovodInternalError):
    """Some ranks have taken a step that others have not."""


class Situation(enum.Enum):
    """What a rank is doing as it sends a header."""

    PASSING = enum.auto()  # It continues with its script after this header.
    WAITING = enum.auto()  # It keeps sending headers until no rank is blocked.
    BLOCKED = enum.auto()  # It is waiting in another collective, and sends the header on demand.


class Header(NamedTuple):
    """A header whose allreduce is in flight."""

    name: str
    handle: int
    values: array.array[int]
    flag_count: int


class Agreement(NamedTuple):
    """The result of a header's allreduce."""

    # For each flag, a list with one of the ranks that set it, or an empty list.
    flags: list[list[int]]
    codes: array.array[int]  # The maximum of each code over all ranks.
    has_same_layout: bool
    is_any_blocked: bool
    # Set if the ranks are at different steps. Raise it after the gradients in flight have arrived.
    error: OutOfStepError | None


class StepProtocol:
    """Sends and checks the headers of one optimizer.

    Args:
        process_set: The ranks that train together.
        label: The name of the first parameter, which is used in the operations' names.
        serve: A method that sends a header on demand: when other ranks wait for one while this rank
            is blocked in another collective.

    Attributes:
        applied: How many steps this rank has taken.
        dropped: How often this rank has discarded gradients before sending a header for them.
        rounds: How many headers the current step has had.
        threads: The ids of the threads that train. Only their waits send headers on demand, since
            another thread's wait does not block training.
    """

    def __init__(self, process_set: ProcessSet, label: str, serve: Callable[[], None]) -> None:
        self.process_set = process_set
        self.applied = self.dropped = self.rounds = 0
        self.threads = {threading.get_ident()}
        self._label = ascii(label)[1:-1][:_LONGEST_LABEL]
        self._serve = weakref.WeakMethod(serve)
        self._epoch = _epoch()
        self._token_scope: object = None
        self._parameters: Mapping[str, str] = {}
        self._fingerprints = 0, 0
        # Distinguishes optimizers with the same label. The ranks agree on it at first use.
        self._token = 0
        # Part of the operations' names, since an error may leave unmatched operations behind.
        self._errors = 0
        self.is_waiting = False
        self._has_served_another = False
        self._blocked_answers = 0
        _live[next(_serials)] = self
        _native.on_demand(_serve)

    @property
    def name(self) -> str:
        """The name of this optimizer's operations, which is unique and the same on all ranks."""
        return f"{self._label} #{self._token}.{self._errors}"

    def describe(self, parameters: Mapping[str, str], layout: object) -> None:
        """Set the parameters' shapes and types, which must match on all ranks, and the layout.

        A layout that differs is no error. It is reported as `Agreement.has_same_layout`.
        """
        self._parameters = parameters
        self._fingerprints = _checksum(parameters), _checksum(layout)

    def catch_up(self) -> bool:
        """Reset the counters after a `join` or a `shutdown`, since some ranks have missed steps.

        Returns:
            Whether there has been a `join` or a `shutdown` since the last call.
        """
        if self._epoch == _epoch():
            return False
        self._epoch = _epoch()
        self.applied = self.dropped = self.rounds = 0
        return True

    def note_applied(self) -> None:
        """Count a step that this rank has taken."""
        self.applied += 1
        self.rounds = 0
        _native.report_step(self)

    def send(self, flags: Sequence[object], codes: Sequence[int], situation: Situation) -> Header:
        """Start a header. Ranks that are blocked in another collective send theirs on demand."""
        if not self._has_token():
            self._agree_on_tokens(is_in_use=True)
        if situation is Situation.BLOCKED and self._blocked_answers > 0:
            time.sleep(_PAUSE_SECONDS)
        is_blocked, is_waiting = situation is Situation.BLOCKED, situation is Situation.WAITING
        flags = is_blocked, is_waiting, self._has_served_another, *flags
        self._has_served_another = False
        own, name = rank(), self.name
        numbers: list[int] = []
        for value in (*self._fingerprints, self.applied, self.dropped, self.rounds):
            numbers += value << _RANK_BITS | own, -value << _RANK_BITS | own
        values = array.array("q", [*numbers, *[own + 1 if flag else 0 for flag in flags], *codes])
        handle = _start_maximum(values, name, self.process_set)
        self.rounds += 1
        return Header(name, handle, values, len(flags))

    def wait(self, handle: int) -> bool:
        """Wait for an operation. Meanwhile, other optimizers may send headers on demand.

        Returns:
            False if the handle is unknown, as after a shutdown.
        """
        was_waiting, self.is_waiting = self.is_waiting, True
        try:
            return _native.wait(handle) is not None
        finally:
            self.is_waiting = was_waiting

    def receive(self, header: Header) -> Agreement:
        """Wait for a header and return its result. After an interrupt, it can be called again.

        Raises:
            HorovodInternalError: The job has failed, or the ranks' parameters differ. Transfers
                that have started may then never end.
        """
        try:
            self.wait(header.handle)
        except PermanentHorovodInternalError as error:
            # The error comes from another optimizer's header, sent on demand.
            if not _has_failed(header.handle):
                raise
            raise self._explain_other_parameters(header, error) from None
        finally:
            _native.release(header.handle)
        # A wait for this header further up the stack is over too, so the next may be demanded.
        self.is_waiting = False
        values = header.values
        # For each of the first five values, its largest and its smallest differ by this much.
        spreads = [(values[at] >> _RANK_BITS) + (values[at + 1] >> _RANK_BITS) for at in _PAIRS]
        if spreads[0]:
            raise self._explain_other_parameters(header, None)
        flags, codes = values[10 : 10 + header.flag_count], values[10 + header.flag_count :]
        blocked, waiting, serving, *setters = [[flag - 1] if flag > 0 else [] for flag in flags]
        is_stuck = blocked and waiting and not serving
        self._blocked_answers = self._blocked_answers + 1 if is_stuck else 0
        finding = _describe_difference(values[4:10]) if any(spreads[2:]) else None
        if self._blocked_answers >= _BLOCKED_ANSWERS:
            finding = (
                f"rank {waiting[0]} is taking a step, while rank {blocked[0]} waits for it in "
                "another collective"
            )
        fault = None if finding is None else self.give_up(finding)
        return Agreement(setters, codes, not spreads[1], bool(blocked), fault)

    def give_up(self, finding: str) -> OutOfStepError:
        """Reset the counters and return the error. All ranks call this after the same header."""
        self.applied = self.dropped = self.rounds = self._blocked_answers = 0
        self._errors += 1
        return OutOfStepError(
            f"The ranks are out of step in the optimizer of '{self._label}': {finding}. All ranks "
            "must skip the same steps, so decide by a value that they share, such as "
            "hvd.allreduce(loss)"
        )

    def _explain_other_parameters(self, header: Header, cause: Exception | None) -> Exception:
        name = f"parameters of {header.name}"
        first, *rest = allgather_object_in(self.process_set, self._parameters, name)
        ranks = self.process_set.ranks or []
        for other, theirs in zip(ranks[1:], rest):
            for key in sorted({*first, *theirs}):
                if first.get(key) != theirs.get(key):
                    return PermanentHorovodInternalError(
                        f"Mismatched optimizers: the parameter '{key}' is "
                        f"{first.get(key, 'missing')} on rank {ranks[0]}, but "
                        f"{theirs.get(key, 'missing')} on rank {other}"
                    )
        return cause or PermanentHorovodInternalError("Mismatched optimizers")

    def _has_token(self) -> bool:
        return self._token_scope == _place() or self._token_scope == _epoch()

    def _name_without_token(self) -> str:
        return f"{self._label} of set {self.process_set.process_set_id}"

    def _agree_on_tokens(self, is_in_use: bool) -> None:
        """Match the optimizers that share this one's label with those of the other ranks.

        They match in the order of their creation. A rank may have extra optimizers that it does not
        train with, as long as the match is unambiguous.
        """
        global _last_token  # noqa: PLW0603
        name = self._name_without_token()
        # A late demand from another process set, for an agreement that is under way.
        if name in _agreeing:
            return
        if len(_without_token(name)) > 1:
            gc.collect()  # Otherwise an unreachable optimizer could be counted on some ranks only.
        same_label, ranks = _without_token(name), self.process_set.ranks or []
        is_unsure = len(same_label) > 1 and not is_in_use
        values = array.array("q", [_last_token, len(same_label), -len(same_label), is_unsure])
        values.extend(each == rank() for each in ranks)
        _agreeing.add(name)
        try:
            synchronize(_start_maximum(values, name, self.process_set))
        finally:
            _agreeing.remove(name)
        token, most, least, is_any_unsure, *have_come = values
        if most != -least and (-least > 1 or is_any_unsure):
            raise PermanentHorovodInternalError(
                f"Some ranks have {-least} optimizers whose first parameter is '{self._label}', "
                f"and others {most}, so they cannot be matched. Tell them apart with "
                "named_parameters=model.named_parameters(prefix=...)"
            )
        _last_token = max(_last_token, token + most)
        # A rank that is in `join`, or that an elastic reset adds, does not know these tokens. If
        # there may be such ranks, the tokens expire at the next join or shutdown.
        scope = _place() if all(have_come) and not is_elastic() else _epoch()
        for index, each in enumerate(same_label if most == -least else [self]):
            each._token, each._token_scope, each._errors = token + 1 + index, scope, 0


def _epoch() -> tuple[int, int]:
    return count_shutdowns(), count_joins()


def _place() -> list[int]:
    """Return the rank and the size, in a form that never equals an epoch."""
    return [*_native.layout()[:2]]


def _without_token(name: str) -> list[StepProtocol]:
    unmatched = (each for each in _live.values() if not each._has_token())
    return [each for each in unmatched if each._name_without_token() == name]


def _start_maximum(values: array.array[int], name: str, process_set: ProcessSet) -> int:
    address, count = values.buffer_info()
    buffer = values, address, address, (count,), _native.DTYPES["int64"]
    return _native.allreduce((buffer,), tuple, SCOPE, name, id_of(process_set), Max, 1, 1, True)


def _has_failed(handle: int) -> bool:
    try:
        if _native.poll(handle):
            _native.wait(handle)
    except PermanentHorovodInternalError:
        return True
    return False


def _describe_difference(position: Sequence[int]) -> str | None:
    findings = (
        "rank {ahead} has taken {most} steps, and rank {behind} only {least}",
        "rank {ahead} has dropped gradients that rank {behind} has not",
        "rank {behind} has dropped gradients that rank {ahead} has not",
    )
    for finding, high, low in zip(findings, position[::2], position[1::2]):
        if high >> _RANK_BITS != -(low >> _RANK_BITS):
            ranks = {"ahead": high & _RANK_MASK, "behind": low & _RANK_MASK}
            return finding.format(**ranks, most=high >> _RANK_BITS, least=-(low >> _RANK_BITS))
    return None


def _checksum(value: object) -> int:
    return zlib.crc32(ascii(value).encode())


def _serve(name: str) -> None:
    """Start the operation of this name on demand, because other ranks are waiting for it."""
    own = [each for each in _live.values() if threading.get_ident() in each.threads]
    if same_label := [each for each in _without_token(name) if each in own]:
        same_label[0]._agree_on_tokens(is_in_use=False)
    for protocol in own:
        is_meant = protocol._has_token() and protocol.name == name
        # If the protocol is waiting further up the stack, it sends its next header itself.
        if is_meant and not protocol.is_waiting and (serve := protocol._serve()):
            serve()
            # Report progress only if this protocol is not stuck itself. Ranks that wait in two
            # different steps gain nothing by answering each other.
            for other in own if protocol._blocked_answers == 0 else ():
                other._has_served_another |= other is not protocol
