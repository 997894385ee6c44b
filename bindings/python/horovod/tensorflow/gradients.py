"""Reduces a model's gradients, for the tapes and for all optimizers."""

from __future__ import annotations

import functools
import warnings
from typing import Any, Callable, ContextManager, Mapping, Sequence

import tensorflow as tf

from horovod.common.gradient_options import check_op, check_predivide_factor, cut_into_groups
from horovod.common.life_cycle import is_elastic
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.common.reduce_ops import Average, Sum
from horovod.tensorflow import provenance
from horovod.tensorflow.compression import Compression, Compressor
from horovod.tensorflow.launch import is_compiling, set_id
from horovod.tensorflow.queries import process_set_included_op, size_op
from horovod.tensorflow.reductions import allreduce, grouped_allreduce
from horovod.tensorflow.variables import unwrap

# In a graph, a group of this size sets out while the rest are being computed. Each costs a few
# hand-overs between threads, so small gradients share one.
_BYTES_OF_A_GROUP = 4 << 20

_Gradients = Mapping[int, Any]  # By their position in the caller's list.


class GradientReducer:
    """The options are those of `DistributedOptimizer`, with `groups` as `read_groups` gives it."""

    def __init__(
        self,
        name: str,
        *,
        compression: Compressor = Compression.none,
        sparse_as_dense: bool = False,
        op: int = Average,
        gradient_predivide_factor: float = 1.0,
        groups: int | Sequence[Sequence[Any]] | None = None,
        process_set: ProcessSet = global_process_set,
        scale_local_gradients: bool = True,
        device_dense: str = "",
        device_sparse: str = "",
    ) -> None:
        check_op(op)
        check_predivide_factor(gradient_predivide_factor, op)
        self._name = name
        self._compression = compression
        self._sparse_as_dense = sparse_as_dense
        self._op = op
        self._predivide_factor = gradient_predivide_factor
        self._groups = groups
        self._process_set = process_set
        self._scales_local_gradients = scale_local_gradients
        self._devices: dict[str, Any] = {
            "device_dense": device_dense,
            "device_sparse": device_sparse,
        }
        self._local: dict[int, Any] = {}  # By id, which holding the variable keeps valid.

    def add_local(self, variable: Any) -> None:
        """Never reduce the gradient of this variable."""
        self._local[id(unwrap(variable))] = unwrap(variable)

    def is_local(self, variable: Any) -> bool:
        """Return whether `add_local` has been given this variable."""
        return id(unwrap(variable)) in self._local

    def reduce(
        self,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        use_generic_names: bool = False,
        is_early: bool = False,
        is_new: bool = False,
    ) -> list[Any]:
        """Return the gradients of all ranks together, reduced exactly once.

        One that is known to be reduced passes through. One that may be is only averaged: that
        changes nothing if the ranks have it already, and else still keeps them together.

        Args:
            gradients: Tensors, `IndexedSlices` or None, with None in the same places on all ranks.
            variables: What they are the gradients of.
            use_generic_names: Name the ops `grad_<i>`, without a scope.
            is_early: They may change before an optimizer applies them.
            is_new: They come straight from a backward pass, so none can have been reduced.
        """
        variables = list(map(unwrap, variables))
        inspector = provenance.Inspector()
        results = dict(enumerate(gradients))
        fresh, local, settled_local = {}, {}, set()
        doubtful: dict[ProcessSet, dict[int, Any]] = {}
        for index, (gradient, variable) in enumerate(zip(gradients, variables)):
            if gradient is None:
                continue
            is_reduced = not is_new and inspector.is_reduced(gradient)
            earlier = None if is_early else provenance.take_announcement(variable, is_reduced)
            if is_reduced:
                continue
            if earlier is None or inspector.is_plain(gradient):
                if self.is_local(variable):
                    local[index] = gradient
                else:
                    fresh[index] = self._shape(gradient, variable)
                continue
            self._warn_if_it_matters(earlier, variable)
            if earlier.process_set is None or self.is_local(variable):
                settled_local.add(index)
            else:
                doubtful.setdefault(earlier.process_set, {})[index] = self._shape(
                    gradient, variable
                )

        with self._scope(use_generic_names):
            reduce = functools.partial(self._reduce_in_groups, variables, use_generic_names)
            results.update(_as_member(self._process_set, fresh, reduce))
            if self._scales_local_gradients:
                results.update(_as_member(self._process_set, local, self._divide_by_size))
            for process_set, some in doubtful.items():
                again = GradientReducer(self._name, process_set=process_set, **self._devices)
                average = functools.partial(again._reduce_in_groups, variables, use_generic_names)
                results.update(_as_member(process_set, some, average))

        if is_early:
            for index in (*fresh, *local):
                provenance.announce(variables[index], self._process_set if index in fresh else None)
        for index, result in results.items():
            provenance.mark(result, index in local or index in settled_local)
        return list(results.values())

    def _warn_if_it_matters(self, earlier: provenance.Announcement, variable: Any) -> None:
        own_set = None if self.is_local(variable) else self._process_set
        is_same = earlier.process_set is own_set and (own_set is None or self._op == Average)
        if earlier.is_from_elsewhere and not is_same:
            warnings.warn(
                f"{self._name} takes the gradient of '{variable.name}' for that of a distributed "
                "tape in another tf.function, and so does not reduce it by its own options. If it "
                "is a plain tape's, wrap that tape too. Otherwise, this warning goes away when the "
                "gradients are computed and applied in one function",
                RuntimeWarning,
                stacklevel=2,
            )

    def _shape(self, gradient: Any, variable: Any) -> Any:
        """Return the gradient in the form in which it travels."""
        if isinstance(gradient, tf.IndexedSlices) and not (self._sparse_as_dense or is_compiling()):
            return gradient
        gradient = tf.convert_to_tensor(gradient)
        if gradient.shape.is_fully_defined() or not hasattr(variable, "shape"):
            return gradient
        return tf.ensure_shape(gradient, variable.shape)

    def _scope(self, use_generic_names: bool) -> ContextManager[object]:
        scope: ContextManager[object]
        if use_generic_names and not tf.executing_eagerly():
            scope = tf.compat.v1.get_default_graph().name_scope(None)
        else:
            scope = tf.name_scope(f"{self._name}_Allreduce")
        return scope

    def _reduce_in_groups(
        self, variables: Sequence[Any], use_generic_names: bool, gradients: _Gradients
    ) -> _Gradients:
        results: dict[int, Any] = {}
        for group in self._form_groups(variables, gradients):
            is_sparse = isinstance(gradients[group[0]], tf.IndexedSlices)
            factor = 1.0 if is_sparse else self._predivide_factor
            reduced = grouped_allreduce(
                [gradients[index] for index in group],
                compression=self._compression,
                op=self._op,
                prescale_factor=1 / factor,
                postscale_factor=factor,
                process_set=self._process_set,
                ignore_name_scope=use_generic_names,
                name=f"grad_{group[0]}",
                **self._devices,
            )
            results.update(zip(group, reduced))
        return results

    def _form_groups(self, variables: Sequence[Any], gradients: _Gradients) -> list[list[int]]:
        sparse = [index for index, each in gradients.items() if isinstance(each, tf.IndexedSlices)]
        dense = sorted(gradients.keys() - set(sparse))
        if isinstance(self._groups, int):
            groups = cut_into_groups(dense, self._groups)
        else:
            index_of = {id(variables[index]): index for index in dense}
            listed = ([id(unwrap(each)) for each in group] for group in self._groups or ())
            groups = [[index_of[key] for key in group if key in index_of] for group in listed]
            others = sorted(set(dense).difference(*groups))
            groups += _cut_by_size(others, gradients)
        return [*filter(None, groups), *([index] for index in sparse)]

    def _divide_by_size(self, gradients: _Gradients) -> _Gradients:
        if is_compiling():
            count = allreduce(tf.constant(1), op=Sum, name="size", process_set=self._process_set)
        else:
            count = size_op(set_id(self._process_set))

        def divide(gradient: Any) -> Any:
            if isinstance(gradient, tf.IndexedSlices):
                values = divide(gradient.values)
                return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
            return gradient / tf.cast(count, gradient.dtype)

        return {index: divide(gradient) for index, gradient in gradients.items()}


def _as_member(
    process_set: ProcessSet, gradients: _Gradients, transform: Callable[[_Gradients], _Gradients]
) -> _Gradients:
    """Transform the gradients, unless this rank is alone in the set or outside it."""
    if not gradients:
        return {}
    identifier = set_id(process_set)
    # The graph of an elastic job outlives this size and this membership.
    may_change = is_elastic() and not tf.executing_eagerly()
    if may_change and identifier != 0 and not is_compiling():
        chosen: _Gradients = tf.cond(
            process_set_included_op(identifier) > 0,
            lambda: transform(gradients),
            lambda: dict(gradients),
        )
        return chosen
    if process_set.included() and (may_change or process_set.size() != 1):
        return transform(gradients)
    return gradients


def _cut_by_size(indices: Sequence[int], gradients: _Gradients) -> list[list[int]]:
    if tf.executing_eagerly() or is_compiling():  # Each call blocks, so nothing would overlap.
        return [list(indices)]
    groups: list[list[int]] = []
    size = _BYTES_OF_A_GROUP
    for index in reversed(indices):  # The last layers' gradients are ready first.
        if size >= _BYTES_OF_A_GROUP:
            groups.append([])
            size = 0
        groups[-1].insert(0, index)
        size += (gradients[index].shape.num_elements() or 0) * gradients[index].dtype.size
    return groups
