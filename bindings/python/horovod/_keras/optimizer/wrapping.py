"""Wraps a Keras optimizer in a subclass that reduces gradients before it applies them.

The functions come first, and then a mixin for each kind of optimizer. `horovod.keras` has its own
`DistributedOptimizer`, with another order of arguments.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Iterator, Sequence

from horovod._keras.backends import backend
from horovod._keras.layers import is_variable, name_of, statistics_of, trainable_weights_of
from horovod._keras.library import is_keras_3, keras, keras_of
from horovod._keras.optimizer import internals
from horovod._keras.optimizer.accumulator import Apply
from horovod._keras.optimizer.mixin import (
    Distributed,
    Distribution,
    Irreplaceable,
    VariableList,
    attach,
    distribution_of,
    plain_class_of,
)
from horovod._keras.settings import Settings
from horovod.common.gradient_options import read_groups
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.common.reduce_ops import Average, Sum


def DistributedOptimizer(  # noqa: N802
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = backend.compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Wrap a Keras optimizer so that it steps with the gradients of all ranks.

    The result is an instance of a subclass with the same name. It shares its learning rate, its
    slots and its step count with `optimizer`.

    Args:
        optimizer: Any Keras optimizer. If it is distributed already, these arguments replace the
            earlier ones.
        name: The name of the operations. The default is "Distributed" and the class's name.
        device_dense: The TensorFlow device that reduces dense gradients.
        device_sparse: The TensorFlow device that gathers sparse gradients.
        compression: Applied to each dense gradient before it is reduced.
        sparse_as_dense: Reduce `IndexedSlices` as dense gradients.
        gradient_predivide_factor: Gradients are divided by this before `Average` sums them, and
            multiplied by it afterwards.
        op: `Average` or `Sum`.
        backward_passes_per_step: How many steps' gradients are accumulated locally for one update.
        average_aggregated_gradients: Divide the accumulated gradients by
            `backward_passes_per_step`.
        num_groups: Deprecated form of `groups`.
        groups: Lists of variables whose gradients are reduced together, or the number of such
            lists. It does not change the results.
        process_set: The ranks that take part. On the other ranks the optimizer steps alone.
        scale_local_gradients: Divide the gradients of local variables by the number of ranks.
    """
    return distribute(
        optimizer,
        name=name,
        device_dense=device_dense,
        device_sparse=device_sparse,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        gradient_predivide_factor=gradient_predivide_factor,
        op=op,
        backward_passes_per_step=backward_passes_per_step,
        average_aggregated_gradients=average_aggregated_gradients,
        groups=read_groups(groups, num_groups, is_variable, name_of),
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )


def PartialDistributedOptimizer(  # noqa: N802
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = backend.compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
    *,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
) -> Any:
    """Like `DistributedOptimizer`, but each rank trains `local_layers` with its own gradients.

    Raises:
        ValueError: `local_layers` is not a built layer or a list of them.
    """
    if isinstance(local_layers, Iterator):
        local_layers = list(local_layers)
    local_variables = trainable_weights_of(local_layers)
    distributed = DistributedOptimizer(
        optimizer,
        name,
        device_dense,
        device_sparse,
        compression,
        sparse_as_dense,
        gradient_predivide_factor,
        op,
        backward_passes_per_step,
        average_aggregated_gradients,
        groups=groups,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )
    for variable in [*local_variables, *statistics_of(local_layers)]:
        distributed.register_local_var(variable)
    return distributed


def distribute(optimizer: Any, **options: Any) -> Any:
    """Return a distributed optimizer that shares its `__dict__`, and so all state, with this.

    The keywords are the fields of `Settings`.
    """
    settings = Settings(**options)
    _check_type(optimizer)
    twin = object.__new__(plain_class_of(optimizer))
    object.__setattr__(twin, "__dict__", vars(optimizer))
    return distribute_in_place(twin, settings)


def distribute_in_place(optimizer: Any, settings: Settings) -> Any:
    """Make `optimizer` itself distributed, keeping its state, and return it."""
    _check_type(optimizer)
    inner = internals.innermost(optimizer)
    own_passes = getattr(inner, "gradient_accumulation_steps", None)
    if own_passes and settings.backward_passes_per_step > 1:
        raise ValueError("Use either backward_passes_per_step or gradient_accumulation_steps")
    name = settings.name or f"Distributed{type(inner).__name__}"
    _attach(optimizer, Distribution(dataclasses.replace(settings, name=name), optimizer))
    # Imported late, since it imports this package.
    from horovod._keras.fitting import patch_fit

    patch_fit(keras_of(optimizer))
    _watch_loss_scaling(keras_of(optimizer))
    return optimizer


def _check_type(optimizer: object) -> None:
    if not internals.is_optimizer(optimizer):
        raise ValueError(f"Expected a Keras optimizer, not {type(optimizer).__name__}")


def _attach(optimizer: Any, distribution: Distribution) -> None:
    for each in (internals.innermost(optimizer), optimizer):
        if not isinstance(each, Distributed):
            object.__setattr__(each, "__class__", _make_class(each, distribution.settings))
        attach(each, distribution)


def _make_class(optimizer: Any, settings: Settings) -> type:
    plain, library = type(optimizer), keras_of(optimizer)
    mixin: type = _DistributedLegacy if internals.is_legacy(optimizer) else _DistributedKeras2
    if is_keras_3(library):
        mixin = _DistributedStateless if backend.is_stateless else _DistributedKeras3

    # Keras saves the names of the module and the class. With these, a file does not mention
    # Horovod.
    members = {"__module__": plain.__module__, "_plain_class": plain, "_settings": settings}
    cls = type(plain.__name__, (mixin, plain), members)
    _share_registered_name(cls, plain, library)
    return cls


def _share_registered_name(cls: type, plain: type, library: Any) -> None:
    registered = library.utils.get_registered_name(plain)
    package, separator, name = registered.partition(">")
    if separator:
        library.utils.get_custom_objects().pop(
            registered, None
        )  # Keras 2.11 refuses to replace it.
        library.utils.register_keras_serializable(package, name)(cls)
        library.utils.get_custom_objects()[registered] = plain


@functools.lru_cache(maxsize=None)
def _watch_loss_scaling(library: Any) -> None:
    """Make each LossScaleOptimizer around a distributed optimizer distributed too.

    It skips the update if its gradients overflow, so it must see the same gradients on all ranks.
    Its constructor is patched, since the inner optimizer is not told when it is wrapped, and
    `compile` may wrap it implicitly.
    """
    base = library.mixed_precision.LossScaleOptimizer
    # From Keras 2.9 until Keras 3, that class only chooses one of its subclasses.
    for cls in [base] if "__init__" in vars(base) else base.__subclasses__():
        cls.__init__ = _followed_by_take_over(cls.__init__)


def _followed_by_take_over(initialize: Any) -> Any:
    @functools.wraps(initialize)
    def initialize_and_take_over(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        distribution = distribution_of(self.inner_optimizer) or distribution_of(self)
        if distribution is not None:
            _attach(self, distribution)
        elif any(map(distribution_of, getattr(self.inner_optimizer, "optimizers", ()))):
            raise ValueError(
                "Under loss scaling, pass the whole MultiOptimizer to hvd.DistributedOptimizer, "
                "and not its parts"
            )

    return initialize_and_take_over


class _Keras2(Distributed):
    @backend.as_written
    def minimize(self, *args: Any, **kwargs: Any) -> Any:
        with self._distribution.reducing_late():
            return super().minimize(*args, **kwargs)


class _DistributedKeras2(_Keras2):
    """For the subclasses of `keras.optimizers.Optimizer`."""

    def build(self, var_list: Any, *args: Any, **kwargs: Any) -> None:
        """Create the slots."""
        super().build(var_list, *args, **kwargs)
        self._distribution.note_build(var_list)

    @backend.as_written
    def compute_gradients(self, *args: Any, **kwargs: Any) -> list[tuple[Any, Any]]:
        """Return the pairs of reduced gradient and variable."""
        compute = super().compute_gradients
        return self._compute_and_reduce(lambda: compute(*args, **kwargs))

    @backend.as_written
    def _compute_gradients(
        self, loss: Any, var_list: Any, grad_loss: Any = None, tape: Any = None
    ) -> list[tuple[Any, Any]]:
        if grad_loss is None:
            return self.compute_gradients(loss, var_list, tape)
        return self._compute_and_reduce(
            lambda: backend.differentiate(loss, var_list, grad_loss, tape, lambda value: value)
        )


class _DistributedLegacy(_Keras2):
    """For the subclasses of `keras.optimizers.legacy.Optimizer`."""

    def get_gradients(self, loss: Any, params: Any) -> list[Any]:
        """Return the reduced gradients, in graph mode."""
        import tensorflow as tf

        compute, variables = super().get_gradients, tf.nest.flatten(params)
        pairs = self._compute_and_reduce(lambda: zip(compute(loss, variables), variables))
        return [gradient for gradient, _ in pairs]

    def get_updates(self, loss: Any, params: Any) -> Any:
        """Return the operations of a step, in graph mode."""
        with self._distribution.reducing_late():
            return super().get_updates(loss, params)

    @backend.as_written
    def _compute_gradients(self, *args: Any, **kwargs: Any) -> list[tuple[Any, Any]]:
        compute = super()._compute_gradients
        return self._compute_and_reduce(lambda: compute(*args, **kwargs))

    @backend.as_written
    def compute_gradients(self, loss: Any, var_list: Any, tape: Any = None) -> Any:
        """Return the pairs of reduced gradient and variable."""
        return self._compute_gradients(loss, var_list, tape=tape)


class _DistributedKeras3(Distributed):
    """For TensorFlow and PyTorch, where a step assigns to variables."""

    # In early Keras 3 it is a plain attribute.
    if hasattr(keras.optimizers.Optimizer, "iterations"):

        @property
        def iterations(self) -> Any:
            """The number of calls, including those that only accumulate."""
            count, distribution = super().iterations, self._distribution
            if distribution.accumulator and distribution.is_delegating:
                # Adam's bias correction must count updates, not passes. Schedules do not read this
                # property.
                passes = distribution.accumulator.passes
                return count if internals.scales_loss(self) else count // passes
            return count

    def build(self, *args: Any, **kwargs: Any) -> None:
        """Create the slots."""
        super().build(*args, **kwargs)
        self._distribution.note_build(self._trainable_variables)

    @Irreplaceable
    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        """Reduce the gradients, and update the variables."""
        given = trainable_variables
        variables = list(self._trainable_variables if given is None else given)
        if self._distribution.is_delegating or len(grads) == 0:
            self._call_plain("apply", grads, given)
        elif len(grads) != len(variables):
            raise ValueError(
                f"There are {len(grads)} gradients for {len(variables)} variables; pass the "
                "variables too, or build the optimizer for them"
            )
        else:
            self._reduce_and_apply(list(grads), variables, self._apply_reduced)

    def _apply_reduced(self, gradients: Sequence[Any], variables: Sequence[Any]) -> None:
        self._call_plain("apply", gradients, variables)

    @backend.as_written
    def _compute_gradients(
        self, loss: Any, var_list: Any, grad_loss: Any = None, tape: Any = None
    ) -> list[tuple[Any, Any]]:
        return self._compute_and_reduce(
            lambda: backend.differentiate(loss, var_list, grad_loss, tape, self.scale_loss)
        )

    def _reduce_and_apply(self, gradients: list[Any], variables: list[Any], apply: Apply) -> Any:
        is_summed = self._distribution.accumulator or self._distribution.settings.op == Sum
        if is_summed and any(getattr(each, "overwrite_with_gradient", False) for each in variables):
            raise ValueError(
                "The gradients of float8 layers carry their scales, which must not be summed; use "
                "op=hvd.Average, and gradient_accumulation_steps for backward_passes_per_step"
            )
        result = super()._reduce_and_apply(gradients, variables, apply)
        return result if self._distribution.accumulator is None else internals.step_counter(self)


class _DistributedStateless(_DistributedKeras3):
    """For JAX. A step sees only what `variables` lists, so the accumulator's are appended."""

    @property
    def variables(self) -> VariableList:
        """The optimizer's variables."""
        listed, distribution = super().variables, self._distribution
        accumulator = None if distribution.is_delegating else distribution.accumulator
        # A LossScaleOptimizer's list ends with that of the optimizer inside it.
        if accumulator is None or internals.scales_loss(self):
            return listed
        return VariableList([*listed, accumulator.counter, *accumulator.sums])

    def save_own_variables(self, store: Any) -> None:
        """Save what a plain optimizer would."""
        with self._distribution.delegating():
            super().save_own_variables(store)

    def load_own_variables(self, store: Any) -> None:
        """Load what a plain optimizer would."""
        with self._distribution.delegating():
            super().load_own_variables(store)

    def stateless_apply(self, *args: Any, **kwargs: Any) -> Any:
        """Reduce the gradients, and return the new trainable and optimizer variables."""
        if self._distribution.is_delegating:
            return super().stateless_apply(*args, **kwargs)
        # The base class's method calls `apply`. That of a subclass, such as LossScaleOptimizer, may
        # not.
        return keras.optimizers.Optimizer.stateless_apply(self, *args, **kwargs)

    def _apply_reduced(self, gradients: Sequence[Any], variables: Sequence[Any]) -> None:
        if self._plain_class.stateless_apply is keras.optimizers.Optimizer.stateless_apply:
            super()._apply_reduced(gradients, variables)
            return
        internals.build(self, variables)
        self._check_variables_are_known(variables)
        given, known = dict(zip(map(id, variables), gradients)), self._trainable_variables
        state, weights = ([each.value for each in some] for some in (self.variables, known))
        weights, state = self.stateless_apply(
            state, [given.get(id(each)) for each in known], weights
        )
        for variable, value in zip([*known, *self.variables], [*weights, *state]):
            variable.assign(value)
