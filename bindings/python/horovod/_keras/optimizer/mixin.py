"""The state and the methods that a distributed optimizer adds, in every version of Keras."""

from __future__ import annotations

import contextlib
import types
import weakref
from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator, Sequence

from horovod._keras.backends import backend
from horovod._keras.layers import are_same, read_variables
from horovod._keras.optimizer import internals
from horovod._keras.optimizer.accumulator import Accumulator, Apply
from horovod._keras.settings import Settings


class Distribution:
    """The distributed state of an optimizer. A LossScaleOptimizer shares it with its inner one.

    Attributes:
        is_delegating: Whether we have called into Keras's own code. Overridden methods then only
            forward their calls, so that nothing is reduced twice.
        reduces_early: False while gradients are computed that go straight to the update.
        built_for: The variables that `build` was given.
    """

    def __init__(self, settings: Settings, optimizer: Any) -> None:
        inner = weakref.ref(internals.innermost(optimizer))
        self.settings = settings
        self.reducer = backend.make_reducer(settings, lambda: internals.rate_variables_of(inner()))
        self.accumulator = None
        if settings.backward_passes_per_step > 1:
            self.accumulator = Accumulator(settings, self.reducer)
        self.local_variables: list[Any] = []
        self.built_for: list[Any] = []
        self.is_delegating = False
        self.reduces_early = self.accumulator is None
        self.note_build(vars(inner()).get("_trainable_variables") or ())

    def note_build(self, variables: Any) -> None:
        """Record all variables that the optimizer may be asked to update."""
        self.built_for = self.built_for or list(variables)
        if self.accumulator is not None and backend.is_stateless:
            self.accumulator.build(self.built_for)

    def delegating(self) -> contextlib.AbstractContextManager[None]:
        """Return a scope in which `is_delegating` is True."""
        return self._with("is_delegating", True)

    def reducing_late(self) -> contextlib.AbstractContextManager[None]:
        """Return a scope in which `reduces_early` is False."""
        return self._with("reduces_early", False)

    @contextlib.contextmanager
    def _with(self, name: str, value: bool) -> Iterator[None]:
        before = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, before)


if TYPE_CHECKING:
    _Optimizer = Any
else:
    _Optimizer = object

# A distributed optimizer shares its `__dict__` with the plain one, so our state is kept here.
_distributions: weakref.WeakKeyDictionary[Any, Distribution] = weakref.WeakKeyDictionary()
_running_replacements: set[tuple[int, str]] = set()


class VariableList(list):  # type: ignore[type-arg]
    """Supports both `optimizer.variables` and `optimizer.variables()`."""

    def __call__(self) -> VariableList:
        """Return the list itself."""
        return self


class Irreplaceable:
    """A method that keeps reducing gradients even if the script assigns a function to its name.

    tensorflow-recommenders-addons makes such assignments. `Distributed._call_plain` then calls the
    assigned function with the reduced gradients.
    """

    def __init__(self, method: Callable[..., Any]) -> None:
        self._name, self._method = method.__name__, backend.as_written(method)

    def __get__(self, optimizer: Any, owner: type | None = None) -> Any:
        return self._method if optimizer is None else types.MethodType(self._method, optimizer)

    def __set__(self, optimizer: Any, function: Any) -> None:
        vars(optimizer)[self._name] = function
        if function == self.__get__(optimizer):  # The script is restoring the original method.
            self.__delete__(optimizer)

    def __delete__(self, optimizer: Any) -> None:
        vars(optimizer).pop(self._name, None)


class Distributed(_Optimizer):  # type: ignore[misc]
    """The mixin that comes before the optimizer's own class in a distributed optimizer's bases."""

    _plain_class: Any
    _settings: Settings

    def register_local_var(self, var: Any) -> None:
        """Never reduce the gradient of this variable. Call it before the first step."""
        for variable in read_variables([var]):
            self._distribution.local_variables.append(variable)
            self._distribution.reducer.add_local(variable)

    @property
    def variables(self) -> VariableList:
        """The optimizer's variables."""
        listed = super().variables
        return VariableList(listed() if callable(listed) else listed)

    @Irreplaceable
    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[Any, Any]], *args: Any, **kwargs: Any
    ) -> Any:
        """Reduce the gradients, and update the variables."""

        def apply(gradients: Sequence[Any], variables: Sequence[Any]) -> Any:
            pairs = list(zip(gradients, variables))
            return self._call_plain("apply_gradients", pairs, *args, **kwargs)

        pairs = list(grads_and_vars)
        return self._reduce_and_apply(
            [each for each, _ in pairs], [each for _, each in pairs], apply
        )

    @property
    def _distribution(self) -> Distribution:
        if self not in _distributions:  # This is a copy, as from `from_config`.
            attach(self, Distribution(self._settings, self))
        return _distributions[self]

    @property
    def _agg_helper(self) -> Accumulator | None:
        return self._distribution.accumulator

    @backend.as_written
    def _allreduce(self, grads: Sequence[Any], vars: Sequence[Any]) -> list[Any]:
        return self._distribution.reducer.reduce(list(grads), list(vars), is_early=True)

    def _call_plain(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call what has been assigned to a method's name, or else the plain optimizer's method."""
        key = id(self), name
        if name not in vars(self) or key in _running_replacements:
            return getattr(super(), name)(*args, **kwargs)
        _running_replacements.add(key)
        try:
            return vars(self)[name](*args, **kwargs)
        finally:
            _running_replacements.remove(key)

    def _compute_and_reduce(
        self, compute: Callable[[], Iterable[tuple[Any, Any]]]
    ) -> list[tuple[Any, Any]]:
        """Compute gradients, and reduce them now if the caller may clip or inspect them."""
        with self._distribution.reducing_late():
            pairs = list(compute())
        if not self._distribution.reduces_early:
            return pairs
        variables = [variable for _, variable in pairs]
        return list(zip(self._allreduce([each for each, _ in pairs], variables), variables))

    def _reduce_and_apply(self, gradients: list[Any], variables: list[Any], apply: Apply) -> Any:
        distribution = self._distribution
        if distribution.is_delegating or not variables:
            return apply(gradients, variables)
        if distribution.accumulator is None and are_same(variables, distribution.built_for):
            reduced = distribution.reducer.reduce(gradients, variables)
            with distribution.delegating():
                return apply(reduced, variables)
        given = dict(zip(map(backend.key_of, variables), gradients))

        def apply_present(gradients: Sequence[Any], variables: Sequence[Any]) -> Any:
            pairs = [
                (gradient, variable)
                for gradient, variable in zip(gradients, variables)
                if gradient is not None or backend.key_of(variable) in given
            ]
            with distribution.delegating():
                return apply([each for each, _ in pairs], [each for _, each in pairs])

        if distribution.accumulator is not None:
            internals.build(self, variables)
        # A script may omit pairs without a gradient, and each rank may omit different ones.
        known = list(map(backend.key_of, distribution.built_for))
        if len(given) == len(variables) and given.keys() <= set(known) and list(given) != known:
            gradients, variables = list(map(given.get, known)), distribution.built_for
        if distribution.accumulator is not None:
            return distribution.accumulator.step(self, gradients, variables, apply_present)
        return apply_present(distribution.reducer.reduce(gradients, variables), variables)


def attach(optimizer: Any, distribution: Distribution) -> None:
    """Give an instance of `Distributed` its distribution."""
    _distributions[optimizer] = distribution


def plain_class_of(optimizer: Any) -> Any:
    """Return the optimizer's class without our mixin."""
    return optimizer._plain_class if isinstance(optimizer, Distributed) else type(optimizer)


def distribution_of(optimizer: Any) -> Distribution | None:
    """Return the optimizer's `Distribution`, or None if it is not distributed."""
    return optimizer._distribution if isinstance(optimizer, Distributed) else None
