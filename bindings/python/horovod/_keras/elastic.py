"""The state of a Keras model in a job whose workers come and go."""

from __future__ import annotations

from typing import Any, Callable, TypeVar

from horovod._keras import model_state
from horovod._keras.backends import backend as _backend
from horovod._keras.layers import is_variable
from horovod._keras.optimizer import anatomy
from horovod._keras.optimizer.mixin import distribution_of
from horovod.common.elastic import ObjectState
from horovod.common.layout import rank
from horovod.common.objects import broadcast_object

_Result = TypeVar("_Result")


def run(func: Callable[..., _Result]) -> Callable[..., _Result]:
    """Decorate `func(state, ...)`, so that it starts again whenever the workers change.

    Each start finds rank 0's state on every rank: as last committed after a failure, and else as
    it was. Call `init` first.
    """
    return _backend.run_elastically(func)


class TensorFlowKerasState(ObjectState):
    """The variables of a model and of its optimizer, and any other values.

    Args:
        model: Must be built.
        optimizer: By default the model's. Unless it has its slots, it gets them for this model.
        backend: Has no effect.
        **kwargs: Each becomes an attribute, as for `ObjectState`.
    """

    def __init__(
        self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any
    ) -> None:
        if not model.built:
            raise ValueError("The model must be built first; call it on a batch, or call build")
        self.model = model
        self.optimizer = getattr(model, "optimizer", None) if optimizer is None else optimizer
        self.backend = backend
        # UpdateBatchStateCallback keeps the logs of the batch that `batch` names here.
        super().__init__(broadcast_object, rank, _batch_logs=None, **kwargs)
        self._take_snapshot()

    def restore(self) -> None:
        """Go back to the saved variables and values."""
        _backend.abandon_step(self.model)
        _backend.write(*self._saved_variables)
        super().restore()

    def _take_snapshot(self) -> None:
        _backend.fetch_variables(self.model)
        # With the seeds of random layers, which Keras 3 does not count among the weights.
        variables = [each for each in self.model.variables if is_variable(each)]
        for optimizer in self._prepare_optimizers():
            variables += anatomy.state_of(optimizer)
            distribution = distribution_of(optimizer)
            if distribution is not None and distribution.accumulator is not None:
                variables += [distribution.accumulator.counter, *distribution.accumulator.sums]
        variables = list({id(each): each for each in variables}.values())
        # Reading fails if the last step did, and then the old snapshot must stay whole.
        values = _backend.read(variables)
        super()._take_snapshot()
        self._saved_variables = variables, values

    def _receive_values(self) -> None:
        optimizers = self._prepare_optimizers()
        local = model_state.local_variables_of(optimizers)
        shared = model_state.shared_variables(self.model.weights, optimizers, local)
        model_state.broadcast_variables(shared, 0)
        super()._receive_values()

    def _prepare_optimizers(self) -> list[Any]:
        """Make all variables now, so that a new worker has those of one that has trained."""
        compiled = getattr(self.model, "optimizer", None)
        optimizers = model_state.optimizers_in(
            compiled if self.optimizer is None else self.optimizer
        )
        # `compile` may have put a LossScaleOptimizer around the one that was given.
        outer = {id(anatomy.innermost(each)): each for each in model_state.optimizers_in(compiled)}
        optimizers = [outer.get(id(each), each) for each in optimizers]
        for optimizer in optimizers:
            if not anatomy.is_built(optimizer):
                anatomy.build(optimizer, self.model.trainable_variables)
            distribution = distribution_of(optimizer)
            accumulator = None if distribution is None else distribution.accumulator
            if accumulator is not None and not accumulator.sums:
                accumulator.build(self.model.trainable_variables)
        return optimizers


class KerasState(TensorFlowKerasState):
    """The variables of a built model and of its optimizer, and any other values."""

    def __init__(self, model: Any, optimizer: Any = None, **kwargs: Any) -> None:
        super().__init__(model, optimizer, **kwargs)
