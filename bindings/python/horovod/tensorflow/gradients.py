"""Reduces a model's gradients exactly once, for the tapes and for all optimizers.

`GradientReducer.reduce` first has the ranks agree on which gradients they have (`headers`), and
skips those that are reduced already (`provenance`). `_GradientSender` then sends the rest in
groups.
"""

from __future__ import annotations

import dataclasses
import enum
from dataclasses import dataclass
from typing import Any, Callable, ContextManager, Dict, Sequence

import tensorflow as tf

from horovod.common.gradient_options import check_op, check_predivide_factor, cut_into_groups
from horovod.common.life_cycle import is_elastic
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.common.reduce_ops import Average, Max, Sum
from horovod.tensorflow import provenance, sparse
from horovod.tensorflow.compression import Compression, Compressor
from horovod.tensorflow.headers import Rates, header_for
from horovod.tensorflow.launch import is_compiling, on_device, set_id
from horovod.tensorflow.provenance import Origin
from horovod.tensorflow.queries import process_set_included_op, size_op
from horovod.tensorflow.reductions import allreduce, grouped_allreduce
from horovod.tensorflow.variables import is_sharded, unwrap

# In a graph, start reducing a group once this many bytes are ready, while the rest are being
# computed. Each group costs a few thread switches, so small gradients share one.
_BYTES_OF_A_GROUP = 4 << 20

_Gradients = Dict[int, Any]  # By their position in the caller's list.


class _Form(enum.IntEnum):
    """The form in which a gradient is sent. If the ranks disagree, the maximum is used."""

    ABSENT = 0
    SLICES_32 = 1  # IndexedSlices, by the type of their indices.
    SLICES_64 = 2
    DENSE = 3


class GradientReducer:
    """Combines the ranks' gradients for one tape or optimizer.

    Args:
        name: The scope of the ops.
        scale_local_gradients: As for `DistributedOptimizer`.
        rates: Returns the variables of the learning rates, for the replica check.
        **options: The fields of `_GradientSender`.
    """

    def __init__(
        self, name: str, *, scale_local_gradients: bool = True, rates: Rates = tuple, **options: Any
    ) -> None:
        self.name = name
        self.sender = _GradientSender(**options)
        self.scales_local_gradients = scale_local_gradients
        self.rates = rates
        self._local: dict[int, Any] = {}  # By id. Holding the variable keeps its id valid.

    def add_local(self, variable: Any) -> None:
        """Never reduce the gradient of this variable."""
        self._local[id(unwrap(variable))] = unwrap(variable)

    def is_local(self, variable: Any) -> bool:
        """Return whether each rank keeps its own gradient of this variable."""
        return id(unwrap(variable)) in self._local or is_sharded(variable)

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def reduce(
        self,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        use_generic_names: bool = False,
        is_early: bool = False,
        is_new: bool = False,
    ) -> list[Any]:
        """Return the reduced gradients.

        Args:
            gradients: Tensors, `IndexedSlices` or None. One that this rank lacks counts as zeros,
                unless all ranks lack it. In a graph, all ranks fail if they lack different ones.
            variables: The variable of each gradient.
            use_generic_names: Name the ops `grad_<i>`, without a scope.
            is_early: The script may change the results before an optimizer applies them.
            is_new: The gradients come straight from a backward pass, so none is reduced yet.
        """
        step = _Step(self, gradients, variables, use_generic_names, is_new)
        process_set = self.sender.process_set
        with self._scope(use_generic_names):
            results = _as_member(process_set, step.run, lambda: dict(step.gradients))
        for index, source in enumerate(step.sources):
            if not is_early:
                provenance.note_update(source)
            elif step.origins.get(index) != Origin.REDUCED:
                own_set = None if index in step.local else process_set
                provenance.note_reduction(source, own_set, bool(step.local))
        for result in results.values():
            provenance.mark(result, Origin.REDUCED)
        return [results.get(index) for index in range(len(variables))]

    def _scope(self, use_generic_names: bool) -> ContextManager[object]:
        scope: ContextManager[object]
        if use_generic_names and not tf.executing_eagerly():
            scope = tf.compat.v1.get_default_graph().name_scope(None)
        else:
            scope = tf.name_scope(f"{self.name}_Allreduce")
        return scope


class _Step:
    """One call of `GradientReducer.reduce`."""

    def __init__(
        self,
        reducer: GradientReducer,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        use_generic_names: bool,
        is_new: bool,
    ) -> None:
        self._reducer, self._sender = reducer, reducer.sender
        self._variables, self._use_generic_names = variables, use_generic_names
        self._members: tf.Tensor | None = None
        self._first_group: set[int] = set()  # The gradients that were sent with the header.
        self.sources = list(map(unwrap, variables))
        self.local = {at for at, each in enumerate(self.sources) if reducer.is_local(each)}
        self.gradients = {at: each for at, each in enumerate(gradients) if each is not None}
        averaged_in = self._sender.process_set if self._sender.op == Average else None
        self.origins = {
            at: Origin.PLAIN
            if is_new
            else provenance.origin_of(each, self.sources[at], averaged_in)
            for at, each in self.gradients.items()
        }

    def run(self) -> _Gradients:
        """Return all gradients that any rank has."""
        gradients = dict(self.gradients)
        shared = [at for at in range(len(self.sources)) if at not in self.local]
        for at in gradients.keys() - self.local:
            if self.origins[at] != Origin.REDUCED:
                gradients[at] = self._sender.prepare(gradients[at], self.sources[at])
        if shared and tf.executing_eagerly():
            self._agree_eagerly(gradients, shared)
        elif shared and {self.origins.get(at) for at in shared} - {None} != {Origin.REDUCED}:
            self._agree_in_graph(gradients, shared)
        unsent = sorted(gradients.keys() - self._first_group)
        plain, unknown = (
            {at: gradients[at] for at in unsent if self.origins[at] == origin}
            for origin in (Origin.PLAIN, Origin.UNKNOWN)
        )
        with tf.control_dependencies([] if self._members is None else [self._members]):
            return {**gradients, **self._reduce(plain), **self._reduce_unless_alike(unknown)}

    def _codes(self, gradients: _Gradients, shared: Sequence[int]) -> list[int]:
        pairs = ((self.origins.get(at, 0), _form_of(gradients.get(at))) for at in shared)
        return [int(code) for pair in pairs for code in pair]

    def _agree_eagerly(self, gradients: _Gradients, shared: Sequence[int]) -> None:
        """Give each gradient the form that it has on the other ranks, using zeros if it is None."""
        header = header_for([self.sources[at] for at in shared], self._sender.process_set)
        own = self._codes(gradients, shared)
        codes = header.exchange(self._reducer.name, own, self._reducer.rates)
        if codes != own:
            for at, origin, form in zip(shared, codes[::2], codes[1::2]):
                if origin > Origin.REDUCED:
                    self.origins[at] = Origin(origin)
                    gradients[at] = _in_form(gradients.get(at), self.sources[at], _Form(form))

    def _agree_in_graph(self, gradients: _Gradients, shared: Sequence[int]) -> None:
        """Add the header's op to the graph, with the first group of gradients if possible."""
        header = header_for([self.sources[at] for at in shared], self._sender.process_set)
        codes, present = self._codes(gradients, shared), [at for at in shared if at in gradients]
        missing = [_name_of(self._variables[at], at) for at in shared if at not in gradients]

        def send(tensors: Sequence[tf.Tensor], spec: dict[str, Any]) -> list[tf.Tensor]:
            sums, self._members = header.add_to_graph(
                tensors, spec, codes, missing, self._reducer.rates, self._use_generic_names
            )
            return sums

        plain = {at: gradients[at] for at in present if self.origins[at] == Origin.PLAIN}
        # Wait for a gradient, so that a step whose dataset has run out sends no header.
        first_ready = [getattr(gradients[at], "values", gradients[at]) for at in present[-1:]]
        with tf.control_dependencies(first_ready):
            reduced = self._sender.send_first_group(plain, self.sources, send)
        gradients.update(reduced)
        self._first_group = set(reduced)
        if reduced and isinstance(self._sender.groups, int):
            self._sender = dataclasses.replace(self._sender, groups=max(self._sender.groups - 1, 1))

    def _reduce(self, gradients: _Gradients) -> _Gradients:
        shared = {at: each for at, each in gradients.items() if at not in self.local}
        local = {at: each for at, each in gradients.items() if at in self.local}
        if local and self._reducer.scales_local_gradients:
            local = _divide_by_size(local, self._sender.process_set)
        sent = self._sender.send(shared, self.sources, self._use_generic_names, self._members)
        return {**sent, **local}

    def _reduce_unless_alike(self, gradients: _Gradients) -> _Gradients:
        """Reduce gradients that may derive from reduced ones, unless all ranks have the same."""
        by_set: dict[ProcessSet, _Gradients] = {}
        has_local_ones = False
        for at, gradient in gradients.items():
            earlier = provenance.last_reduction(self.sources[at])
            if earlier is not None and earlier.process_set is not None and at not in self.local:
                by_set.setdefault(earlier.process_set, {})[at] = gradient
                has_local_ones |= earlier.has_local_ones
        if not by_set:
            return gradients

        def differ(process_set: ProcessSet, some: _Gradients) -> tf.Tensor:
            def compare() -> tf.Tensor:
                # Clipping by a norm that includes local gradients gives each rank its own scale.
                return provenance.differ(list(some.values()), process_set, has_local_ones)

            return _as_member(process_set, compare, lambda: tf.constant(False))

        def keep() -> _Gradients:
            kept = dict(gradients)
            for process_set, some in by_set.items() if has_local_ones else ():
                kept.update(self._average(some, process_set))
            for at in kept.keys() - self.local if is_compiling() else ():
                if isinstance(kept[at], tf.IndexedSlices) and kept[at] is gradients[at]:
                    kept[at] = sparse.pad_for_xla(kept[at], self._sender.process_set)
            return kept

        own_set = self._sender.process_set
        is_plain = tf.reduce_any([differ(*each) for each in by_set.items()])
        if list(by_set) != [own_set]:
            vote = tf.cast(is_plain, tf.int32)
            is_plain = allreduce(vote, op=Max, name="verdict", process_set=own_set) > 0
        results: _Gradients = tf.cond(is_plain, lambda: self._reduce(gradients), keep, name="once")
        return results

    def _average(self, gradients: _Gradients, process_set: ProcessSet) -> _Gradients:
        sender = dataclasses.replace(self._sender, op=Average, process_set=process_set)
        averages: _Gradients = _as_member(
            process_set,
            lambda: sender.send(gradients, self.sources, self._use_generic_names, None),
            lambda: gradients,
        )
        return averages


def _as_member(
    process_set: ProcessSet, together: Callable[[], Any], alone: Callable[[], Any]
) -> Any:
    """Return `together()`, unless this rank is alone in the set or outside it."""
    identifier = set_id(process_set)
    # The graph of an elastic job is still used after the size and the members change.
    may_change = is_elastic() and not tf.executing_eagerly()
    if may_change and identifier != 0 and not is_compiling():
        return tf.cond(process_set_included_op(identifier) > 0, together, alone)
    if process_set.included() and (may_change or process_set.size() != 1):
        return together()
    return alone()


def _form_of(gradient: Any) -> _Form:
    if not isinstance(gradient, tf.IndexedSlices):
        return _Form.ABSENT if gradient is None else _Form.DENSE
    return _Form.SLICES_64 if gradient.indices.dtype == tf.int64 else _Form.SLICES_32


def _in_form(gradient: Any, source: Any, form: _Form) -> Any:
    if form is _Form.DENSE:
        return tf.zeros_like(source) if gradient is None else tf.convert_to_tensor(gradient)
    if gradient is None:
        shape = tf.shape(source)
        no_rows = tf.zeros(tf.concat([[0], shape[1:]], 0), source.dtype)
        gradient = tf.IndexedSlices(no_rows, tf.zeros([0], tf.int32), shape)
    indices = tf.cast(gradient.indices, tf.int64 if form is _Form.SLICES_64 else tf.int32)
    return tf.IndexedSlices(gradient.values, indices, gradient.dense_shape)


def _name_of(source: Any, index: int) -> str:
    return f"'{getattr(source, 'path', getattr(source, 'name', 'tensor'))}' (number {index})"


def _divide_by_size(gradients: _Gradients, process_set: ProcessSet) -> _Gradients:
    if not is_compiling():
        count = size_op(set_id(process_set))
    elif is_elastic():
        count = allreduce(tf.constant(1), op=Sum, name="size", process_set=process_set)
    else:
        count = process_set.size()

    def divide(gradient: Any) -> Any:
        if isinstance(gradient, tf.IndexedSlices):
            return tf.IndexedSlices(divide(gradient.values), gradient.indices, gradient.dense_shape)
        return gradient / tf.cast(count, gradient.dtype)

    return {index: divide(gradient) for index, gradient in gradients.items()}


@dataclass(frozen=True)
class _GradientSender:
    """Sends gradients in groups. The fields are the options of `DistributedOptimizer`."""

    compression: Compressor = Compression.none
    sparse_as_dense: bool = False
    op: int = Average
    gradient_predivide_factor: float = 1.0
    groups: int | Sequence[Sequence[Any]] | None = None
    process_set: ProcessSet = global_process_set
    device_dense: str = ""
    device_sparse: str = ""

    def __post_init__(self) -> None:
        check_op(self.op)
        check_predivide_factor(self.gradient_predivide_factor, self.op)

    def prepare(self, gradient: Any, source: Any) -> Any:
        """Return the gradient in the form in which it is sent."""
        if isinstance(gradient, tf.IndexedSlices) and not self.sparse_as_dense:
            if not is_compiling():
                return gradient
            if self.op in (Average, Sum):
                values = tf.ensure_shape(gradient.values, [None, *source.shape[1:]])
                return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
        gradient = tf.convert_to_tensor(gradient)
        if gradient.shape.is_fully_defined() or not hasattr(source, "shape"):
            return gradient
        return tf.ensure_shape(gradient, source.shape)

    def send_first_group(
        self,
        gradients: _Gradients,
        sources: Sequence[Any],
        send: Callable[[Sequence[tf.Tensor], dict[str, Any]], list[tf.Tensor]],
    ) -> _Gradients:
        """Have `send` reduce the group that is ready first, so that it shares the header's op.

        That op works in host memory, and only sums or averages. If it cannot be used, `send` gets
        no tensors.
        """
        dense = {at: each for at, each in gradients.items() if isinstance(each, tf.Tensor)}
        has_devices = is_compiling() or tf.config.get_visible_devices("GPU")
        if not dense or has_devices or self.op not in (Average, Sum):
            send([], {"reduce_op": Sum})
            return {}
        group = max(self._form_groups(dense, sources), key=max)
        factor = self.gradient_predivide_factor
        spec = {"reduce_op": self.op, "prescale_factor": 1 / factor, "postscale_factor": factor}
        with on_device(self.device_dense):
            smaller, contexts = zip(*(self.compression.compress(dense[at]) for at in group))
            results = map(self.compression.decompress, send(list(smaller), spec), contexts)
            return dict(zip(group, results))

    def send(
        self,
        gradients: _Gradients,
        sources: Sequence[Any],
        use_generic_names: bool,
        members: tf.Tensor | None,
    ) -> _Gradients:
        """Return the reduced gradients. `members` counts the ranks that are not in `join`."""
        slices = {at: each for at, each in gradients.items() if isinstance(each, tf.IndexedSlices)}
        dense = {at: each for at, each in gradients.items() if at not in slices}
        results: _Gradients = {}
        for group in self._form_groups(dense, sources):
            reduced = grouped_allreduce(
                [dense[index] for index in group],
                device_dense=self.device_dense,
                compression=self.compression,
                op=self.op,
                prescale_factor=1 / self.gradient_predivide_factor,
                postscale_factor=self.gradient_predivide_factor,
                process_set=self.process_set,
                ignore_name_scope=use_generic_names,
                name=f"grad_{group[0]}",
            )
            results.update(zip(group, reduced))
        if slices:
            with on_device(self.device_sparse):
                results.update(self._gather(slices, use_generic_names, members))
        return results

    def _form_groups(self, dense: _Gradients, sources: Sequence[Any]) -> list[list[int]]:
        if isinstance(self.groups, int):
            return cut_into_groups(sorted(dense), self.groups)
        index_of = {id(sources[index]): index for index in dense}
        listed = ([id(unwrap(each)) for each in group] for group in self.groups or ())
        groups = [[index_of[key] for key in group if key in index_of] for group in listed]
        groups += _cut_by_size(sorted(set(dense).difference(*groups)), dense)
        return list(filter(None, groups))

    def _gather(
        self, slices: _Gradients, use_generic_names: bool, members: tf.Tensor | None
    ) -> _Gradients:
        def allgather(each: Any, op: int, process_set: ProcessSet, name: str) -> Any:
            return allreduce(
                each, op=op, name=name, process_set=process_set, ignore_name_scope=use_generic_names
            )

        def by(gather: Any) -> _Gradients:
            place = self.op, self.process_set
            return {at: gather(each, *place, f"grad_{at}") for at, each in slices.items()}

        if is_compiling():
            return by(sparse.gather_under_xla)
        if self.op not in (Average, Sum):
            return by(allgather)  # This raises an error that explains the limit.
        if members is None:
            members = allreduce(tf.constant(1), op=Sum, name="size", process_set=self.process_set)
        results: _Gradients = tf.cond(
            tf.equal(members, size_op(set_id(self.process_set))),
            lambda: by(allgather),
            lambda: by(sparse.gather_beside_joined_ranks),
            name="sparse",
        )
        return results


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
