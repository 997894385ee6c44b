"""Keeps the optimizers of all ranks at the same step, whatever the framework.

Each reduction of gradients has a *header*, which is one small allreduce. It says how far each rank
has come, what parameters it has, and which of them have a gradient. So gradients are never taken
for those of another step or parameter, and one that no rank has can stay absent.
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
from horovod.common.layout import rank, size
from horovod.common.life_cycle import count_shutdowns, is_elastic
from horovod.common.objects import allgather_object_in
from horovod.common.process_sets import ProcessSet, id_of
from horovod.common.reduce_ops import Max
from horovod.common.waiting import count_joins, synchronize

SCOPE = "gradients"

# A value is sent with its rank in the low bits, so that the maximum also names a rank that has it.
_RANK_BITS = 24
_RANK_MASK = (1 << _RANK_BITS) - 1
_LONGEST_LABEL = 200
# A blocked rank may be waiting for another optimizer, which the others then serve. If it answers
# so often while they wait and serve nothing, it is a deadlock. The pauses give them the time.
_BLOCKED_ANSWERS, _PAUSE_SECONDS = 50, 0.02

_serials = itertools.count()
_last_token = 0
_agreeing: set[str] = set()
_live: weakref.WeakValueDictionary[int, StepProtocol] = weakref.WeakValueDictionary()


class OutOfStepError(PermanentHorovodInternalError):
    """Some ranks have taken a step that others have not."""


class Situation(enum.Enum):
    """What a rank is doing as it sends a header."""

    PASSING = enum.auto()  # It goes on with its script after this one.
    WAITING = enum.auto()  # It sends headers until no rank is blocked.
    BLOCKED = enum.auto()  # It answers a demand from inside another collective.


class Header(NamedTuple):
    """A header on its way."""

    name: str
    handle: int
    values: array.array[int]
    flag_count: int


class Agreement(NamedTuple):
    """What the headers of all ranks say together."""

    # For each flag, the ranks that have set it: none, or one of them.
    flags: list[list[int]]
    codes: array.array[int]  # The greatest of each.
    has_same_layout: bool
    is_any_blocked: bool
    # Set if the ranks are at different steps. Raise it once their transfers are done.
    error: OutOfStepError | None


class StepProtocol:
    """One optimizer's part in that agreement.

    Args:
        process_set: The ranks that train together.
        label: The name of the first parameter, for the operations' names.
        serve: A method that sends a header when other ranks wait for it and this one is blocked.

    Attributes:
        applied: How many steps this rank has taken.
        dropped: How often it has dropped gradients that the other ranks had not heard of.
        rounds: How many headers the present step has had.
        threads: Those that train. Another's wait does not keep this rank from its next header.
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
        self._token = 0  # Tells optimizers with one label apart. It is agreed at the first use.
        self._errors = 0  # In the names, since an error may leave operations behind.
        self.is_waiting = False
        self._has_served_another = False
        self._blocked_answers = 0
        _live[next(_serials)] = self
        _native.on_demand(_serve)

    @property
    def name(self) -> str:
        """The same on all ranks, and different for each optimizer."""
        return f"{self._label} #{self._token}.{self._errors}"

    def describe(self, parameters: Mapping[str, str], layout: object) -> None:
        """Set each parameter's shape and type, which must agree, and a layout that need not."""
        self._parameters = parameters
        self._fingerprints = _checksum(parameters), _checksum(layout)

    def catch_up(self) -> bool:
        """Count from 0 after a `join` or a `shutdown`, in which some ranks have missed steps.

        Returns:
            Whether there has been one since the last call.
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

    def send(self, flags: Sequence[object], codes: Sequence[int], situation: Situation) -> Header:
        """Start a header. Ranks that are blocked in another collective are asked for theirs."""
        if not self._has_token():
            self._agree_on_tokens(is_in_use=True)
        if situation is Situation.BLOCKED and self._blocked_answers > 0:
            time.sleep(_PAUSE_SECONDS)
        is_blocked, is_waiting = situation is Situation.BLOCKED, situation is Situation.WAITING
        flags = is_blocked, is_waiting, self._has_served_another, *flags
        self._has_served_another = False
        own, values = rank(), array.array("q")
        for value in (*self._fingerprints, self.applied, self.dropped, self.rounds):
            values.extend((value << _RANK_BITS | own, -value << _RANK_BITS | own))
        values.extend([own + 1 if flag else 0 for flag in flags])
        values.extend(codes)
        handle = _start_maximum(values, self.name, self.process_set)
        self.rounds += 1
        return Header(self.name, handle, values, len(flags))

    def wait(self, handle: int) -> None:
        """Wait for an operation, and meanwhile serve the demands for other optimizers."""
        was_waiting, self.is_waiting = self.is_waiting, True
        try:
            _native.wait(handle)
        finally:
            self.is_waiting = was_waiting

    def receive(self, header: Header) -> Agreement:
        """Return what a header says. If the wait is interrupted, it can be called again.

        Raises:
            HorovodInternalError: The job has failed, or the ranks' parameters differ. Transfers
                that have started may then never end.
        """
        try:
            self.wait(header.handle)
        except PermanentHorovodInternalError as error:
            if not _has_failed(header.handle):  # It comes from serving another optimizer.
                raise
            raise self._explain_other_parameters(header, error) from None
        finally:
            _native.release(header.handle)
        values = header.values
        parameters, layout, *position = (values[at : at + 2] for at in range(0, 10, 2))
        if _differ(*parameters):
            raise self._explain_other_parameters(header, None)
        flags, codes = values[10 : 10 + header.flag_count], values[10 + header.flag_count :]
        blocked, waiting, serving, *setters = ([flag - 1] if flag > 0 else [] for flag in flags)
        is_stuck = blocked and waiting and not serving
        self._blocked_answers = self._blocked_answers + 1 if is_stuck else 0
        finding = _describe_difference(position)
        if self._blocked_answers >= _BLOCKED_ANSWERS:
            finding = (
                f"rank {waiting[0]} is taking a step, while rank {blocked[0]} waits for it in "
                "another collective"
            )
        fault = None if finding is None else self.give_up(finding)
        return Agreement(setters, codes, not _differ(*layout), bool(blocked), fault)

    def give_up(self, finding: str) -> OutOfStepError:
        """Count from 0 again, and return the error. All ranks call it after the same header."""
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
        return self._token_scope == _epoch() or self._token_scope == _place()

    def _name_without_token(self) -> str:
        return f"{self._label} of set {self.process_set.process_set_id}"

    def _agree_on_tokens(self, is_in_use: bool) -> None:
        """Match this optimizer's namesakes with those of the other ranks.

        They match in the order in which they were made. A rank may also have further ones that it
        does not train with, as long as there is no doubt about which is meant.
        """
        global _last_token  # noqa: PLW0603
        name = self._name_without_token()
        if name in _agreeing:  # A demand from another process set has come late.
            return
        if len(_without_token(name)) > 1:
            gc.collect()  # Or one that has been dropped could count on some ranks only.
        namesakes, ranks = _without_token(name), self.process_set.ranks or []
        is_unsure = len(namesakes) > 1 and not is_in_use
        values = array.array("q", [_last_token, len(namesakes), -len(namesakes), is_unsure])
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
        # A rank that has joined, or that a reset brings, would not know these tokens.
        scope = _place() if all(have_come) and not is_elastic() else _epoch()
        for index, each in enumerate(namesakes if most == -least else [self]):
            each._token, each._token_scope, each._errors = token + 1 + index, scope, 0


def _epoch() -> tuple[int, int]:
    return count_shutdowns(), count_joins()


def _place() -> str:
    return f"{rank()} of {size()}"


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


def _describe_difference(position: Sequence[Sequence[int]]) -> str | None:
    findings = (
        "rank {ahead} has taken {most} steps, and rank {behind} only {least}",
        "rank {ahead} has dropped gradients that rank {behind} has not",
        "rank {behind} has dropped gradients that rank {ahead} has not",
    )
    for finding, (high, low) in zip(findings, position):
        if _differ(high, low):
            ranks = {"ahead": high & _RANK_MASK, "behind": low & _RANK_MASK}
            return finding.format(**ranks, most=high >> _RANK_BITS, least=-(low >> _RANK_BITS))
    return None


def _differ(high: int, low: int) -> bool:
    return high >> _RANK_BITS != -(low >> _RANK_BITS)


def _checksum(value: object) -> int:
    return zlib.crc32(ascii(value).encode())


def _serve(name: str) -> None:
    """Start the operation of this name, for which other ranks wait."""
    own = [each for each in _live.values() if threading.get_ident() in each.threads]
    if namesakes := [each for each in _without_token(name) if each in own]:
        namesakes[0]._agree_on_tokens(is_in_use=False)
    for protocol in own:
        is_meant = protocol._has_token() and protocol.name == name
        # A call further up the stack sends the next header itself, once this wait has ended.
        if is_meant and not protocol.is_waiting and (serve := protocol._serve()):
            serve()
            # If ranks wait in two different steps, serving each other gets them no further.
            for other in own if protocol._blocked_answers == 0 else ():
                other._has_served_another |= other is not protocol
