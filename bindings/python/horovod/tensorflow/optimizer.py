"""`DistributedOptimizer`, and its wrappers for a `tf.compat.v1.train.Optimizer`.

Keras optimizers are passed on to `horovod._keras.optimizer`.
"""

from __future__ import annotations

from typing import Any, Callable, Iterable, Sequence

import tensorflow as tf

from horovod.common.gradient_options import check_passes, read_groups
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.common.reduce_ops import Adasum, Average, check_adasum
from horovod.tensorflow import provenance
from horovod.tensorflow.compression import Compression, Compressor
from horovod.tensorflow.gradients import GradientReducer
from horovod.tensorflow.reductions import grouped_allreduce
from horovod.tensorflow.variables import branch, is_variable


def DistributedOptimizer(  # noqa: N802
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: int | Sequence[Sequence[Any]] | None = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Wrap an optimizer so that it steps with the gradients of all ranks.

    Args:
        optimizer: A `tf.compat.v1.train.Optimizer`, or a Keras optimizer.
        name: The name of the result and its ops. The default is "Distributed" and the class's name.
        use_locking: Has no effect, since the wrapped optimizer does the updates.
        device_dense: The device for the reductions of dense gradients.
        device_sparse: The device for the reductions of `IndexedSlices`.
        compression: Applied to each dense gradient before it is reduced.
        sparse_as_dense: Convert `IndexedSlices` to dense tensors first.
        backward_passes_per_step: How many gradients are accumulated locally before each update.
        op: How the ranks' gradients are combined. With `Adasum` each rank steps with its own
            gradients, and the changes of the weights are combined. That needs a TensorFlow 1
            optimizer.
        gradient_predivide_factor: Gradients are divided by this before `Average` sums them, and
            multiplied by it afterwards.
        average_aggregated_gradients: Divide the accumulated gradients by
            `backward_passes_per_step`.
        num_groups: Deprecated form of `groups`.
        groups: Lists of variables whose gradients are reduced together, or the number of such lists
            to divide the variables into. It does not change the results.
        process_set: The ranks that take part. On the other ranks the optimizer steps alone.
        scale_local_gradients: Divide the gradients of local variables (see `register_local_var`) by
            the number of ranks.
    """
    check_passes(backward_passes_per_step)
    is_v1 = isinstance(optimizer, tf.compat.v1.train.Optimizer)
    if op == Adasum and (average_aggregated_gradients or not is_v1):
        raise ValueError(
            "op=hvd.Adasum needs a tf.compat.v1.train.Optimizer, and takes no "
            "average_aggregated_gradients"
        )
    options: dict[str, Any] = {
        "device_dense": device_dense,
        "device_sparse": device_sparse,
        "compression": compression,
        "sparse_as_dense": sparse_as_dense,
        "op": op,
        "gradient_predivide_factor": gradient_predivide_factor,
        "groups": read_groups(groups, num_groups, is_variable, lambda each: each.name),
        "process_set": process_set,
        "scale_local_gradients": scale_local_gradients,
    }
    if not is_v1:
        from horovod._keras.optimizer import distribute

        return distribute(
            optimizer,
            name=name,
            backward_passes_per_step=backward_passes_per_step,
            average_aggregated_gradients=average_aggregated_gradients,
            **options,
        )

    if isinstance(optimizer, _Wrapper):
        raise ValueError("This optimizer is distributed already; wrap it only once")
    name = name or f"Distributed{'Delta' if op == Adasum else ''}{type(optimizer).__name__}"
    reducer = GradientReducer(name, **options)
    accumulator = None
    if backward_passes_per_step > 1:
        if tf.executing_eagerly():
            raise ValueError(
                "With a tf.compat.v1 optimizer, backward_passes_per_step works only in a graph; "
                "in eager mode use a Keras optimizer"
            )
        accumulator = _Accumulator(
            backward_passes_per_step,
            None if op == Adasum else reducer,
            average_aggregated_gradients,
            sparse_as_dense,
        )
    common = optimizer, name, use_locking, reducer, accumulator
    if op != Adasum:
        return _Wrapper(*common)
    check_adasum(process_set, bool(tf.config.get_visible_devices("GPU")))
    return _AdasumWrapper(*common, compression=compression, device=device_dense)


class _Wrapper(tf.compat.v1.train.Optimizer):  # type: ignore[misc]
    """Reduces gradients in `compute_gradients`, or else in `apply_gradients`."""

    def __init__(
        self,
        optimizer: Any,
        name: str,
        use_locking: bool,
        reducer: GradientReducer,
        accumulator: _Accumulator | None,
    ) -> None:
        super().__init__(use_locking=use_locking, name=name)
        self._optimizer = optimizer
        # Restoring a checkpoint does this only for the wrapper.
        optimizer._maybe_initialize_trackable()
        self._reducer = reducer
        self._agg_helper = accumulator

    def register_local_var(self, var: Any) -> None:
        """Never reduce the gradient of `var`. See `scale_local_gradients`."""
        self._reducer.add_local(var)

    def compute_gradients(self, *args: Any, **kwargs: Any) -> list[tuple[Any, Any]]:
        """Return pairs of a reduced gradient and its variable."""
        gradients, variables = _unzip(self._optimizer.compute_gradients(*args, **kwargs))
        if self._agg_helper is not None:
            return list(zip(self._agg_helper.add(gradients, variables), variables))
        return list(zip(self._reduce(gradients, variables, is_early=True), variables))

    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[Any, Any]], global_step: Any = None, name: Any = None
    ) -> Any:
        """Apply the gradients, after reducing those that `compute_gradients` has not."""
        gradients, variables = _unzip(grads_and_vars)
        if self._agg_helper is None:
            return self._step(gradients, variables, global_step, name)
        if not self._agg_helper.has_added(gradients, variables):
            gradients = self._agg_helper.add(gradients, variables)
        return self._agg_helper.apply_if_due(
            gradients,
            variables,
            lambda: self._step(gradients, variables, global_step, None),
            global_step,
            name,
        )

    def get_slot(self, *args: Any, **kwargs: Any) -> Any:
        """Return the wrapped optimizer's slot."""
        return self._optimizer.get_slot(*args, **kwargs)

    def get_slot_names(self) -> Any:
        """Return the names of the wrapped optimizer's slots."""
        return self._optimizer.get_slot_names()

    def variables(self) -> Any:
        """Return the wrapped optimizer's variables."""
        return self._optimizer.variables()

    def _reduce(self, gradients: Sequence[Any], variables: Sequence[Any], is_early: bool) -> Any:
        return self._reducer.reduce(gradients, variables, is_early=is_early, is_new=is_early)

    def _step(
        self, gradients: Sequence[Any], variables: Sequence[Any], global_step: Any, name: Any
    ) -> Any:
        pairs = list(zip(self._reduce(gradients, variables, is_early=False), variables))
        return self._optimizer.apply_gradients(pairs, global_step=global_step, name=name)

    # With these, a tf.train.Checkpoint of the wrapper is one of the wrapped optimizer.
    def _trackable_children(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer._trackable_children(*args, **kwargs)

    def _lookup_dependency(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer._lookup_dependency(*args, **kwargs)

    def _create_or_restore_slot_variable(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer._create_or_restore_slot_variable(*args, **kwargs)

    @property
    def _deferred_dependencies(self) -> Any:
        return self._optimizer._deferred_dependencies


class _AdasumWrapper(_Wrapper):
    """Lets each rank step with its own gradients, and combines the changes of the weights."""

    def __init__(self, *args: Any, compression: Compressor, device: str) -> None:
        super().__init__(*args)
        self._compression = compression
        self._device = device

    def _reduce(self, gradients: Sequence[Any], variables: Sequence[Any], is_early: bool) -> Any:
        return gradients

    def _step(
        self, gradients: Sequence[Any], variables: Sequence[Any], global_step: Any, name: Any
    ) -> Any:
        shared = [
            variable
            for gradient, variable in zip(gradients, variables)
            if gradient is not None and not self._reducer.is_local(variable)
        ]
        # A plain read may share its memory with the variable.
        starts = [tf.raw_ops.DeepCopy(x=each) for each in shared]
        with tf.control_dependencies(starts):
            step = super()._step(gradients, variables, global_step, None)
        with tf.control_dependencies([] if tf.executing_eagerly() else [step]):
            own = [each.read_value() - start for each, start in zip(shared, starts)]
        changes = grouped_allreduce(
            own, device_dense=self._device, compression=self._compression, op=Adasum, name="changes"
        )
        updates = [
            each.assign(start + change) for each, start, change in zip(shared, starts, changes)
        ]
        return tf.group(step, updates, name=name)


def _unzip(pairs: Iterable[tuple[Any, Any]]) -> tuple[list[Any], list[Any]]:
    listed = list(pairs)
    return [gradient for gradient, _ in listed], [variable for _, variable in listed]


class _Accumulator:
    """Sums the gradients of several runs of a graph, for `backward_passes_per_step`.

    Its variables are in the collection LOCAL_VARIABLES.

    Args:
        passes: How many runs make a step.
        reducer: Reduces the sums after the last run. None leaves them local.
        is_averaging: Divide the sums by `passes`.
        sparse_as_dense: Accept `IndexedSlices`.
    """

    def __init__(
        self,
        passes: int,
        reducer: GradientReducer | None,
        is_averaging: bool,
        sparse_as_dense: bool,
    ) -> None:
        self._passes = passes
        self._reducer = reducer
        self._is_averaging = is_averaging
        self._sparse_as_dense = sparse_as_dense
        # One optimizer may train several sets of variables in turn, so each set has its own
        # counter.
        self._stores: dict[frozenset[int], tuple[Any, dict[int, Any]]] = {}
        self._counters: dict[int, Any] = {}  # By the variable's id: the passes since its last step.
        self._inputs: set[tf.Operation] = set()  # All ops that the arguments of `add` depend on.
        self._results: set[tf.Operation] = set()

    @property
    def counter(self) -> Any:
        """The variable that counts the passes since the first train op's last step, if any."""
        return next((counter for counter, _ in self._stores.values()), None)

    def has_added(self, gradients: Sequence[Any], variables: Sequence[Any]) -> bool:
        """Return whether the gradients derive from results of `add`, or are fed in their place."""
        if not any(id(each) in self._counters for each in variables):
            return False
        ancestors = _ancestors(gradients)
        if not ancestors.isdisjoint(self._results):
            return True
        # A script may fetch the results and feed them back, through separate placeholders.
        fed = {op for op in ancestors if op.type.startswith("Placeholder")}
        reads_variables = any(each.op in ancestors for each in variables)
        return bool(fed) and fed.isdisjoint(self._inputs) and not reads_variables

    def add(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """Return this rank's sums so far, or the reduced sums in the last pass of a step."""
        present = [index for index, gradient in enumerate(gradients) if gradient is not None]
        owners = [variables[index] for index in present]
        if not owners:
            raise ValueError("None of the variables has a gradient")
        self._inputs |= _ancestors(gradients)
        counter, sums = self._store_for(owners)
        totals = [total + self._dense(gradients[index]) for total, index in zip(sums, present)]

        def finish() -> list[Any]:
            result = [each / self._passes for each in totals] if self._is_averaging else totals
            if self._reducer is not None:
                result = self._reducer.reduce(result, owners, is_early=True)
            return after([each.assign(tf.zeros_like(each)) for each in [*sums, counter]], result)

        def go_on() -> list[Any]:
            updates = [each.assign(total) for each, total in zip(sums, totals)]
            return after([*updates, counter.assign_add(1)], totals)

        def after(updates: list[Any], results: list[Any]) -> list[Any]:
            with tf.control_dependencies(updates):
                return list(map(tf.identity, results))

        with tf.control_dependencies(totals):
            is_last = counter.read_value() + 1 >= self._passes
        chosen = dict(zip(present, branch(is_last, finish, go_on)))
        for gradient in chosen.values():
            provenance.mark(gradient, provenance.Origin.REDUCED)
            self._results.add(gradient.op)
        return [chosen.get(index) for index in range(len(gradients))]

    def apply_if_due(
        self,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        apply: Callable[[], Any],
        global_step: Any,
        name: str | None,
    ) -> tf.Operation:
        """Return an op that applies the gradients in a step's last pass, and otherwise counts."""
        present = [each for each in gradients if each is not None]
        counter = next(self._counters[id(each)] for each in variables if id(each) in self._counters)
        with tf.control_dependencies(tf.nest.flatten(present, expand_composites=True)):
            is_due = tf.equal(counter.read_value(), 0)

        def count() -> tf.Operation:
            return tf.group([] if global_step is None else global_step.assign_add(1))

        return tf.group(branch(is_due, lambda: tf.group(apply()), count), name=name)

    def _dense(self, gradient: Any) -> tf.Tensor:
        if isinstance(gradient, tf.IndexedSlices) and not self._sparse_as_dense:
            raise ValueError(
                "IndexedSlices cannot be summed over backward_passes_per_step; "
                "pass sparse_as_dense=True"
            )
        return tf.convert_to_tensor(gradient)

    def _store_for(self, variables: Sequence[Any]) -> tuple[Any, list[Any]]:
        key = frozenset(map(id, variables))
        if key not in self._stores:
            made = {
                id(each): _local_variable("horovod_gradient_sum", each.shape, each.dtype.base_dtype)
                for each in variables
            }
            self._stores[key] = _local_variable("horovod_passes", (), tf.int64), made
        counter, sums = self._stores[key]
        self._counters.update(dict.fromkeys(key, counter))
        return counter, [sums[id(each)] for each in variables]


def _ancestors(gradients: Sequence[Any]) -> set[tf.Operation]:
    present = [getattr(each, "values", each) for each in gradients if each is not None]
    unseen, seen = [tf.convert_to_tensor(each).op for each in present], set()
    while unseen:  # No recursion, since graphs are deep.
        op = unseen.pop()
        if op not in seen:
            seen.add(op)
            unseen += [each.op for each in op.inputs]
    return seen


def _local_variable(name: str, shape: Any, dtype: tf.DType) -> Any:
    with tf.init_scope():
        return tf.compat.v1.Variable(
            tf.zeros(shape, dtype),
            trainable=False,
            collections=[tf.compat.v1.GraphKeys.LOCAL_VARIABLES],
            name=name,
            use_resource=True,
        )
