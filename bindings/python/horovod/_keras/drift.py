"""Notices ranks that train different weights, which no reduction of gradients would bring together.

A few numbers travel with the gradients: zeros, except at one step, when they are a 1 and a
fingerprint of the weights. So a rank never waits for another whose count of steps differs, as after
`join`. An elastic job needs no check, since its state is synchronized.
"""

from __future__ import annotations

import warnings
from typing import Any, Sequence

from horovod.common.life_cycle import is_elastic
from horovod.common.process_sets import ProcessSet

CHECKED_STEP = 3  # Scripts broadcast after the first, when the optimizer's slots exist.
ELEMENTS_PER_VARIABLE = 16
MESSAGE = (
    "The ranks have different weights, so each is training a model of its own. Pass "
    "hvd.callbacks.BroadcastGlobalVariablesCallback(0) to fit, or broadcast the variables."
)


def is_wanted(process_set: ProcessSet) -> bool:
    """Return whether this rank has others to compare its weights with."""
    return not is_elastic() and bool(process_set.included()) and (process_set.size() or 0) > 1


def choose(variables: Sequence[Any]) -> list[Any]:
    """Return the variables to compare: the last layers too, as the first may be pretrained."""
    return [*variables[:2], *variables[2:][-4:]]


def differ(own: Any, reduced: Any) -> Any:
    """Return where a fingerprint is further from the ranks' mean than rounding explains."""
    return abs(own - reduced / reduced[0]) > 0.02 * own + 1e-4


def warn() -> None:
    """Tell the user."""
    warnings.warn(MESSAGE, RuntimeWarning, stacklevel=2)
