"""Keeps the optimizers of all ranks at the same step, whatever the framework.

Each reduction of gradients has a *header*, which is one small allreduce. It says how far each rank
has come, what parameters it has, and which of them have a gradient. So gradients are never taken
for those of another step or parameter, and one that no rank has can stay absent.
"""

from __future__ import annotations

import array
import gc
import itertools
import weakref
import zlib
from typing import Callable, Mapping, NamedTuple, Sequence

from horovod import _native
from horovod.common.exceptions import PermanentHorovodInternalError
from horovod.common.layout import rank
from horovod.common.life_cycle import count_shutdowns
from horovod.common.objects import allgather_object_in
from horovod.common.process_sets import ProcessSet, id_of
from horovod.common.reduce_ops import Max
from horovod.common.waiting import count_joins

SCOPE = "gradients"

# A value is sent with its rank in the low bits, so that the maximum also names a rank that has it.
_RANK_BITS = 24
_RANK_MASK = (1 << _RANK_BITS) - 1
_LONGEST_LABEL = 200

_serials = itertools.count(1)
_live: weakref.WeakValueDictionary[int, StepProtocol] = weakref.WeakValueDictionary()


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
    # Set if the ranks are at different steps. Raise it once their transfers are done.
    error: PermanentHorovodInternalError | None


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
    """

    def __init__(self, process_set: ProcessSet, label: str, serve: Callable[[], None]) -> None:
        self.process_set = process_set
        self.applied = self.dropped = self.rounds = 0
        self._label = ascii(label)[1:-1][:_LONGEST_LABEL]
        self._serve = weakref.WeakMethod(serve)
        self._epoch = count_shutdowns(), count_joins()
        self._parameters: Mapping[str, str] = {}
        self._fingerprints = 0, 0
        # Two optimizers may have the same label. Their first headers differ by an ordinal, and
        # agree on a token that is unique in the job.
        self._ordinal: int | None = None
        self._token = 0
        self._is_new = True
        self._serial = next(_serials)
        _live[self._serial] = self

    @property
    def name(self) -> str:
        """The same on all ranks, and different for each optimizer."""
        if self._token:
            return f"{self._label} #{self._token}"
        return f"{self._label} ({self.take_ordinal()})"

    def take_ordinal(self) -> int:
        """Number this optimizer among its unused namesakes. All ranks must do so in one order."""
        if self._ordinal is None:
            if self._ordinals_of_namesakes():
                gc.collect()  # Otherwise a dropped optimizer could count on some ranks only.
            taken = self._ordinals_of_namesakes()
            self._ordinal = next(each for each in itertools.count() if each not in taken)
        return self._ordinal

    def describe(self, parameters: Mapping[str, str], layout: object) -> None:
        """Set each parameter's shape and type, which must agree, and a layout that need not."""
        self._parameters = parameters
        self._fingerprints = _checksum(parameters), _checksum(layout)

    def catch_up(self) -> bool:
        """Count from 0 after a `join` or a `shutdown`, in which some ranks have missed steps.

        Returns:
            Whether there has been one since the last call.
        """
        epoch = count_shutdowns(), count_joins()
        if epoch == self._epoch:
            return False
        self._epoch = epoch
        self.applied = self.dropped = self.rounds = self._token = 0
        return True

    def note_applied(self) -> None:
        """Count a step that this rank has taken."""
        self.applied += 1
        self.rounds = 0

    def send(self, flags: Sequence[bool], codes: Sequence[int], is_on_demand: bool) -> Header:
        """Start a header. With `is_on_demand`, ranks that are blocked are asked for theirs."""
        own, values = rank(), array.array("q", [self._serial])
        for value in (*self._fingerprints, self.applied, self.dropped, self.rounds):
            values.extend((value << _RANK_BITS | own, -value << _RANK_BITS | own))
        values.extend([own + 1 if flag else 0 for flag in flags])
        values.extend(codes)
        address, count = values.buffer_info()
        buffer = values, address, address, (count,), _native.DTYPES["int64"]
        name, set_id = self.name, id_of(self.process_set)
        handle = _native.allreduce((buffer,), tuple, SCOPE, name, set_id, Max, 1, 1, is_on_demand)
        self.rounds += 1
        return Header(name, handle, values, len(flags))

    def receive(self, header: Header) -> Agreement:
        """Wait for a header. If that is interrupted, it can be called again.

        Raises:
            HorovodInternalError: The job has failed, or the ranks' parameters differ. Transfers
                that have started may then never end.
        """
        try:
            _native.wait(header.handle)
        except PermanentHorovodInternalError as error:
            raise self._explain_other_parameters(header, error) from None
        finally:
            _native.release(header.handle)
        values = header.values
        parameters, layout, *position = (values[at : at + 2] for at in range(1, 11, 2))
        if _differ(*parameters):
            raise self._explain_other_parameters(header, None)
        self._token, self._is_new = self._token or values[0], False
        flags, codes = values[11 : 11 + header.flag_count], values[11 + header.flag_count :]
        setters = [[flag - 1] if flag > 0 else [] for flag in flags]
        return Agreement(setters, codes, not _differ(*layout), self._check_position(position))

    def _check_position(
        self, position: Sequence[Sequence[int]]
    ) -> PermanentHorovodInternalError | None:
        findings = (
            "rank {ahead} has taken {most} steps, and rank {behind} only {least}",
            "rank {ahead} has dropped gradients that rank {behind} has not",
            "rank {behind} has dropped gradients that rank {ahead} has not",
        )
        for finding, (high, low) in zip(findings, position):
            if _differ(high, low):
                self.applied = self.dropped = self.rounds = 0
                ranks = {"ahead": high & _RANK_MASK, "behind": low & _RANK_MASK}
                counts = {"most": high >> _RANK_BITS, "least": -(low >> _RANK_BITS)}
                return PermanentHorovodInternalError(
                    f"The ranks are out of step in the optimizer of '{self._label}': "
                    f"{finding.format(**ranks, **counts)}. All ranks must skip the same steps, so "
                    "decide by a value that they share, such as hvd.allreduce(loss)"
                )
        return None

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

    def _ordinals_of_namesakes(self) -> set[int | None]:
        return {
            each._ordinal
            for each in _live.values()
            if each._is_new and each._label == self._label and each.process_set is self.process_set
        }


def _differ(high: int, low: int) -> bool:
    return high >> _RANK_BITS != -(low >> _RANK_BITS)


def _checksum(value: object) -> int:
    return zlib.crc32(ascii(value).encode())


def _serve(name: str) -> None:
    for protocol in reversed(list(_live.values())):
        is_current = protocol._epoch == (count_shutdowns(), count_joins())
        first_name = f"{protocol._label} ({protocol._ordinal or 0})"
        if name == (protocol.name if protocol._token and is_current else first_name):
            if serve := protocol._serve():
                serve()
            return


_native.on_demand(_serve)
