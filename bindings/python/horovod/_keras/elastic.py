"""The elastic state of a Keras model."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable, TypeVar

from horovod._keras import layer_state, model_state
from horovod._keras.backends import backend as _backend
from horovod._keras.layers import is_variable
from horovod._keras.optimizer import internals
from horovod._keras.optimizer.mixin import distribution_of
from horovod.common.elastic import ObjectState, check_shapes
from horovod.common.layout import rank
from horovod.common.objects import broadcast_object

_Result = TypeVar("_Result")


def run(func: Callable[..., _Result]) -> Callable[..., _Result]:
    """Decorate `func(state, ...)`, so that it is called again whenever the workers change.

    Before each call, rank 0's state is copied to every rank. After a failure that is the last
    committed state, and otherwise the current one. Call `init` first.
    """
    return _backend.run_elastically(func)


class TensorFlowKerasState(ObjectState):
    """An elastic state of a model, all its optimizers, and any other values.

    Args:
        model: The model to train. It must be built.
        optimizer: The default is the model's. If it has no slots yet, it is built for this model.
        backend: Has no effect.
        **kwargs: Python values to track. Each becomes an attribute.
    """

    def __init__(
        self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any
    ) -> None:
        if not model.built:
            raise ValueError("The model must be built first; call it on a batch, or call build")
        self.model = model
        self.optimizer = getattr(model, "optimizer", None) if optimizer is None else optimizer
        self.backend = backend
        # UpdateBatchStateCallback stores the logs of the last finished batch in `_batch_logs`.
        super().__init__(broadcast_object, rank, _batch_logs=None, **kwargs)
        self._take_snapshot()

    def restore(self) -> None:
        """Roll the variables and the values back to the snapshot."""
        _backend.abandon_step(self.model)
        _backend.write(*self._saved_variables)
        layer_state.write(self.model, self._saved_layers)
        self._reset_new_slots()
        super().restore()

    def _take_snapshot(self) -> None:
        _backend.fetch_variables(self.model)
        optimizers = model_state.optimizers_of(self.model, self._prepare_optimizers())
        variables = model_state.variables_of(model_state.weights_of(self.model), optimizers)
        # Add the seeds of random layers, which Keras 3 does not count among the weights.
        known = set(map(id, variables))
        more = (each for each in self.model.variables if id(each) not in known)
        variables += [each for each in more if is_variable(each) and not _backend.is_sharded(each)]
        # Read first: it fails if the last step failed, and then the old snapshot must stay intact.
        values, layers = _backend.read(variables), layer_state.read(self.model)
        super()._take_snapshot()
        self._saved_variables, self._saved_layers = (variables, values), layers

    def _identity(self) -> dict[str, Any]:
        return {**super()._identity(), "kind": "KerasState"}

    def _is_storable(self) -> bool:
        """Return False between the passes of a step, when each rank has sums of its own."""
        distributions = filter(None, map(distribution_of, self._prepare_optimizers()))
        counters = {id(each.accumulator.counter) for each in distributions if each.accumulator}
        return not any(value for each, value in zip(*self._saved_variables) if id(each) in counters)

    def _begin_call(self) -> None:
        given = self._prepare_optimizers()
        local = model_state.local_variables_of(model_state.optimizers_of(self.model, given))
        if local or any(map(_backend.is_sharded, model_state.weights_of(self.model))):
            raise ValueError(
                "--resume-dir stores rank 0's variables only, and this model has local variables "
                "or dynamic embeddings, which differ between ranks"
            )

    def _saved(self) -> Any:
        return {
            "values": super()._saved(),
            "slots": model_state.find_slots(self.model, self._prepare_optimizers()),
            "variables": self._lasting_variables()[1],
            "layers": self._saved_layers,
        }

    def _load(self, saved: Any, folder: Path) -> None:
        model_state.build_slots(self.model, self._prepare_optimizers(), saved["slots"])
        self._take_snapshot()
        variables, _ = self._lasting_variables()
        check_shapes(saved["variables"], variables)
        super()._load(saved["values"], folder)
        self._saved_variables = variables, saved["variables"]
        self._saved_layers = saved["layers"]

    def _lasting_variables(self) -> tuple[list[Any], list[Any]]:
        """Return the saved variables and their values, without metrics, which `fit` creates."""
        transient = set(map(id, model_state.transient_variables_of(self.model)))
        pairs = [pair for pair in zip(*self._saved_variables) if id(pair[0]) not in transient]
        return [variable for variable, _ in pairs], [value for _, value in pairs]

    def _receive_values(self) -> None:
        given = self._prepare_optimizers()
        local = model_state.local_variables_of(model_state.optimizers_of(self.model, given))
        model_state.broadcast_model(self.model, 0, local, optimizers=given)
        super()._receive_values()

    def _reset_new_slots(self) -> None:
        """Reset the slots and gradient sums that were created after the snapshot."""
        saved, weights = set(map(id, self._saved_variables[0])), model_state.weights_of(self.model)
        for optimizer in model_state.optimizers_of(self.model):
            trained = [weights[each] for each in internals.built_for(optimizer, weights)]
            slots = internals.slots_of(optimizer, trained)
            if not saved.issuperset(map(id, slots)) and not any(map(_backend.is_sharded, trained)):
                fresh = optimizer.from_config(optimizer.get_config())
                internals.build(fresh, trained)
                for slot, initial in zip(slots, internals.slots_of(fresh, trained)):
                    if id(slot) not in saved:
                        _backend.write([slot], _backend.read([initial]))
            accumulator = getattr(distribution_of(optimizer), "accumulator", None)
            for total in accumulator.sums if accumulator else ():
                if id(total) not in saved:
                    _backend.clear(total)

    def _prepare_optimizers(self) -> list[Any]:
        """Create all variables now, so that a new worker has the same as one that has trained."""
        compiled = getattr(self.model, "optimizer", None)
        optimizers = model_state.optimizers_in(
            compiled if self.optimizer is None else self.optimizer
        )
        # `compile` may have put a LossScaleOptimizer around the one that was given.
        outer = {
            id(internals.innermost(each)): each for each in model_state.optimizers_in(compiled)
        }
        optimizers = [outer.get(id(each), each) for each in optimizers]
        for optimizer in optimizers:
            if not internals.is_built(optimizer):
                internals.build(optimizer, self.model.trainable_variables)
            distribution = distribution_of(optimizer)
            accumulator = None if distribution is None else distribution.accumulator
            if accumulator is not None and not accumulator.sums:
                accumulator.build(self.model.trainable_variables)
        return optimizers


class KerasState(TensorFlowKerasState):
    """An elastic state of a model, its optimizer, and any other values.

    Args:
        model: The model to train. It must be built.
        optimizer: The default is the model's.
        **kwargs: Python values to track. Each becomes an attribute.
    """

    def __init__(self, model: Any, optimizer: Any = None, **kwargs: Any) -> None:
        super().__init__(model, optimizer, **kwargs)
