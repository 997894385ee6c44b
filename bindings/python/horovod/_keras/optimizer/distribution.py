"""What a distributed optimizer has beside its own state."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

from horovod._keras.backends import backend
from horovod._keras.optimizer.accumulator import Accumulator
from horovod._keras.settings import Settings


class Distribution:
    """Is shared by a LossScaleOptimizer and the optimizer inside it. The one that is called acts.

    Keras neither tracks nor saves an attribute of this type.

    Attributes:
        is_delegating: Whether Keras's own code is at work. Overridden methods that it calls
            meanwhile only pass the call on, so nothing is reduced twice.
        reduces_early: False while gradients are computed that go straight to the update.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.reducer = backend.make_reducer(settings)
        self.accumulator = Accumulator(settings) if settings.backward_passes_per_step > 1 else None
        self.local_variables: list[Any] = []
        self.is_delegating = False
        self.reduces_early = self.accumulator is None

    def delegating(self) -> contextlib.AbstractContextManager[None]:
        """Return a scope in which `is_delegating` holds."""
        return self._with("is_delegating", True)

    def reducing_late(self) -> contextlib.AbstractContextManager[None]:
        """Return a scope in which `reduces_early` does not hold."""
        return self._with("reduces_early", False)

    @contextlib.contextmanager
    def _with(self, name: str, value: bool) -> Iterator[None]:
        before = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, before)
