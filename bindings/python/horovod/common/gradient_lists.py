"""The step protocol for TensorFlow and Keras, which pass all gradients of a step in one list.

They reduce and apply gradients in one call, so each step has exactly one header, and steps need no
counting. A traced step cannot adapt to what the other ranks have, so it sends only a checksum of
which gradients it has.
"""

from __future__ import annotations

import zlib
from typing import Mapping, Sequence

from horovod import _native
from horovod.common.process_sets import ProcessSet, id_of
from horovod.common.steps import Agreement, Situation, StepProtocol

_MOST_NAMES_SHOWN = 8


class _Exchange:
    def __init__(self, process_set: ProcessSet, label: str) -> None:
        self.protocol = StepProtocol(process_set, label, self._serve)
        self.parameters: Mapping[str, str] | None = None
        self.code_count = 0

    def run(self, wants_check: bool, codes: Sequence[int], situation: Situation) -> Agreement:
        self.protocol.catch_up()
        agreement = self.protocol.receive(self.protocol.send([wants_check], codes, situation))
        if agreement.error is not None:
            raise agreement.error
        return agreement

    def _serve(self) -> None:
        self.run(False, [0] * self.code_count, Situation.BLOCKED)


# A script makes a new tape for each step, so the protocol's state is kept here.
_exchanges: dict[tuple[int, str], _Exchange] = {}


def agree_on_gradients(
    process_set: ProcessSet,
    label: str,
    parameters: Mapping[str, str],
    codes: Sequence[int],
    wants_check: bool,
) -> tuple[list[int], bool]:
    """Exchange the header of a step with the other ranks.

    Args:
        process_set: The ranks that train together.
        label: The name of the tape or the optimizer.
        parameters: A result of `describe_parameters`.
        codes: For each parameter, a number for the kind of gradient that this rank has.
        wants_check: Whether this rank asks for a replica check.

    Returns:
        The maximum of each code over all ranks, and whether any rank asks for a replica check.

    Raises:
        HorovodInternalError: The parameters differ, or a rank waits in another collective.
    """
    key = id_of(process_set), label
    exchange = _exchanges.get(key)
    if exchange is None or exchange.protocol.process_set is not process_set:
        exchange = _exchanges[key] = _Exchange(process_set, label)
    if exchange.parameters is not parameters:
        exchange.parameters = parameters
        exchange.protocol.describe(parameters, None)
    exchange.code_count = len(codes)
    while (agreement := exchange.run(wants_check, codes, Situation.WAITING)).is_any_blocked:
        pass
    exchange.protocol.rounds = 0
    _native.report_step(exchange)
    return list(agreement.codes), bool(agreement.flags[0])


def describe_parameters(kinds: Sequence[str]) -> dict[str, str]:
    """Name the parameters by position, since Keras's own names depend on what a rank has built."""
    return {f"number {index}": kind for index, kind in enumerate(kinds)}


def layout_of(parameters: Mapping[str, str], codes: Sequence[int]) -> int:
    """Return the checksum of a traced step, which is below 2**31."""
    return zlib.crc32(ascii((parameters, codes)).encode()) >> 1


def describe_layout_mismatch(missing: Sequence[str], advice: str) -> str:
    """Return the error message for differing checksums. `missing` lists this rank's Nones."""
    more = len(missing) - _MOST_NAMES_SHOWN
    names = ", ".join(missing[:_MOST_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
    return (
        "the ranks have gradients for different variables, or of different kinds. On this rank, "
        f"{names or 'all variables'} {'have none' if missing else 'have one'}. A traced function "
        f"fixes which gradients are None, so all ranks must agree there: {advice}, or run the "
        "step eagerly"
    )
