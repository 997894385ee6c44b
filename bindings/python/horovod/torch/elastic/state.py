"""`TorchState`, the elastic state of a PyTorch script."""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
import warnings
from pathlib import Path as Folder
from typing import Any, Callable, Iterable, Sequence, Tuple

import torch
from torch import nn
from torch.optim import Optimizer

from horovod.common.durable import File
from horovod.common.elastic import ObjectState
from horovod.common.gpus import confirm_gpu_results
from horovod.common.layout import rank
from horovod.common.objects import allgather_object, broadcast_object
from horovod.common.resume import Export
from horovod.torch.elastic import stored
from horovod.torch.elastic.handler import (
    ModelStateHandler,
    OptimizerStateHandler,
    SamplerStateHandler,
    StateDictHandler,
    StateHandler,
)
from horovod.torch.elastic.loose import LooseParameters
from horovod.torch.elastic.sampler import ElasticSampler
from horovod.torch.elastic.sharded import ShardedOptimizerHandler
from horovod.torch.gradients.record import drop_gradients
from horovod.torch.internals import forget_unscaling
from horovod.torch.sharding.optimizer import ShardedBase
from horovod.torch.state_transfer import (
    Path,
    References,
    broadcast_state,
    children_of,
    copy_state,
    find,
    pack,
)

__all__ = [
    "ModelStateHandler",
    "OptimizerStateHandler",
    "SamplerStateHandler",
    "StateDictHandler",
    "StateHandler",
    "TorchState",
    "get_handler_registry",
    "set_handler_registry",
]

_NAME = "TorchState.sync"

_Entry = Tuple[type, Callable[[Any], StateHandler]]

_registry: list[_Entry] = [
    (nn.Module, ModelStateHandler),
    (Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
]
_Copier = Callable[[Any, References], Any]


def get_handler_registry() -> list[_Entry]:
    """Return the pairs of a type and its handler class. The first pair that matches is used."""
    return _registry


def set_handler_registry(registry: Iterable[_Entry]) -> None:
    """Replace the pairs of a type and its handler class, for states that are created later."""
    global _registry  # noqa: PLW0603
    _registry = list(registry)


class TorchState(ObjectState):
    """The state that a PyTorch script needs to continue training after a change of workers.

    Every argument becomes an attribute. Attributes that are assigned later are tracked too, unless
    their names start with `_`. The constructor takes the first snapshot.

    Modules, optimizers, `ElasticSampler`s and other objects with `state_dict` and `load_state_dict`
    are updated in place, even inside lists, tuples and dicts. Other values are replaced, so always
    read them through the state.

    Args:
        model: The module to train.
        optimizer: Its optimizer.
        **kwargs: Further values, such as the epoch, a sampler or a scheduler.
    """

    _is_loaded_by_all = True  # A sync would not replace the objects that the script has made.

    def __init__(
        self, model: nn.Module | None = None, optimizer: Optimizer | None = None, **kwargs: Any
    ) -> None:
        super().__init__(broadcast_object, rank)
        values = {"model": model, "optimizer": optimizer, **kwargs}
        self._keywords = list(values)
        # This comes first, since no general handler for optimizers works for a ShardedOptimizer.
        self._registry: list[_Entry] = [(ShardedBase, ShardedOptimizerHandler), *_registry]
        self._handlers: dict[int, StateHandler] = {}  # By the id of the object.
        self._local = _LocalValues()
        self._saved_references: References | None = None  # Those of the snapshot, for --resume-dir.
        self._adopt(values)
        self._take_snapshot()

    def save(self) -> None:
        """Take a snapshot. With a ShardedOptimizer, every rank must call it."""
        # Do everything that can fail first, so that the snapshot is never partly updated.
        for handler in self._sharded_handlers():
            handler.replicate(is_settled=True)
        super().save()

    def restore(self) -> None:
        """Roll back to the snapshot, and remove attributes that were added after it."""
        present, saved = self._values(), self._saved_state
        for value, _ in self._stateful_in(saved):
            self._handler_of(value).restore()
        self._loose.restore()
        self._local.attempt(copy_state, present, self._references_in(present))
        restored = self._local.attempt(copy_state, saved, self._references_in(saved))
        _keep_own(restored, present, self._local.paths_in(present) + self._local.paths_in(saved))
        for name in present.keys() - restored.keys():
            delattr(self, name)
        self._adopt(restored)

    def on_reset(self) -> None:
        """Drop the gradients of a failed step, reset the samplers, and run the reset callbacks."""
        for value, _ in self._stateful_in(self._values()):
            _reset_transient_state(value)
        super().on_reset()

    def __setattr__(self, name: str, value: Any) -> None:
        former = vars(self).get("_saved_state", {}).get(name)
        if former is not None and former is not value and id(former) in self._handlers:
            self._replace_in_snapshot(name, former, value)
        super().__setattr__(name, value)

    def _replace_in_snapshot(self, name: str, former: object, value: object) -> None:
        """Save an object immediately when it replaces one that is updated in place."""
        if (kind := self._handler_class(value)) is None:
            return
        confirm_gpu_results()
        if kind is self._handler_class(former):
            # Copy the handler, since the snapshot may have the former object under another name
            # too.
            self._handlers[id(value)] = copy.copy(self._handlers[id(former)])
            self._handlers[id(value)].set_value(value)
        else:
            self._handler_of(value).save()
        self._saved_state[name], self._saved_references = value, None

    def _values(self) -> dict[str, Any]:
        later = [name for name in vars(self) if name[0] != "_" and not hasattr(type(self), name)]
        return {name: getattr(self, name) for name in self._keywords + later if hasattr(self, name)}

    def _take_snapshot(self) -> None:
        values = self._values()
        references = self._references_in(values)
        saved = self._local.attempt(copy_state, values, references)
        stateful = [value for value, _ in self._stateful_in(values)]
        for value in stateful:
            if id(value) in self._handlers:  # A new handler saves when it is created.
                self._handlers[id(value)].save()
        self._handlers = {id(value): self._handler_of(value) for value in stateful}
        self._loose = LooseParameters(references)
        self._saved_state, self._saved_references = saved, references
        self._local.forget_all_but(values)

    def _receive_values(self) -> None:
        values = self._values()
        self._local.attempt(pack, values, self._references_in(values))
        local_paths = self._local.paths_in(values)
        references = self._sync_stateful(values)
        LooseParameters.sync(references, _NAME)
        _refer_to_own(references, values, broadcast_object(local_paths, name=_NAME))

        def load(received: dict[str, Any]) -> None:
            _keep_own(received, values, local_paths)
            self._adopt(received)

        broadcast_state(lambda: values, load if rank() else None, 0, _NAME, references=references)
        for handler in self._sharded_handlers():
            handler.replicate(is_settled=False)

    def _sync_stateful(self, values: dict[str, Any]) -> References:
        """Sync each of rank 0's objects into this rank's at the same path, or send it whole."""
        unmatched = [
            (value, (paths, type(self._handler_of(value)).__name__))
            for value, paths in self._stateful_in(values)
        ]
        matches = []
        for paths, kind in broadcast_object([place for _, place in unmatched], name=_NAME):
            fits = (
                at for at, (_, own) in enumerate(unmatched) if own[0] & paths and own[1] == kind
            )
            index = next(fits, None)
            matches.append([] if index is None else [unmatched.pop(index)[0]])
        have_it = zip(*allgather_object(list(map(bool, matches)), _NAME))

        references = References()
        references.add("state", self)
        for index, (match, ranks) in enumerate(zip(matches, have_it)):
            if not all(ranks):
                load = None if match else match.extend
                broadcast_state(match.copy, load, 0, _NAME, references=references)
            self._handler_of(match[0]).sync()
            stored.add_parts(references, index, match[0])
        return references

    def _send_local_state(self, are_hosts_leaving: bool) -> bool:
        for handler in self._sharded_handlers():
            handler.replicate(is_settled=True, to_every_host=are_hosts_leaving)
        return bool(self._sharded_handlers())

    def _identity(self) -> dict[str, Any]:
        return {"kind": "TorchState", "names": sorted(self._keywords)}

    def _saved(self) -> None:
        """Return nothing, since the snapshot has a file of its own."""

    def _begin_call(self) -> None:
        self._catalog = stored.Catalog([value for value, _ in self._stateful_in(self._values())])

    def _export(self, is_root: bool) -> Export:
        writers = super()._export(is_root).writers
        sharded = self._sharded_handlers()
        for number, each in enumerate(sharded):
            writers.update(each.export_piece(number))
        saved = dict(self._saved_state)
        references = self._saved_references or self._references_in(saved)
        self._local.add_to(references)
        stateful = self._stateful_in(saved)
        entries = self._catalog.describe(stateful, references)  # On all ranks, since it may raise.
        if is_root:
            snapshots = [self._handler_of(value)._export(references) for value, _ in stateful]
            contents = saved, snapshots, self._loose.export(references)
            writers[stored.FILE] = stored.writer_of(entries, contents, references)
        return Export(writers, bool(sharded))

    def _import(self, is_root: bool, folder: Folder, files: Sequence[File]) -> None:
        super()._import(is_root, folder, files)
        for number, handler in enumerate(self._sharded_handlers()):
            handler.import_pieces(number, folder, files)

    def _load(self, saved: None, folder: Folder) -> None:
        present, references = self._values(), References()
        references.add("state", self)
        self._local.attempt(copy_state, present, self._references_in(present))
        objects, contents = stored.load(folder, self._stateful_in(present), references)
        values, snapshots, loose = contents
        for value, snapshot in zip(objects, snapshots):
            self._handler_of(value)._import(snapshot)
        LooseParameters.load(loose, references)
        _keep_own(values, present, self._local.paths_in(present))
        self._adopt(values)
        self._take_snapshot()

    def _stateful_in(self, values: dict[str, Any]) -> list[tuple[Any, set[str]]]:
        """Return the objects that are updated in place, and their paths, in a fixed order."""
        found: dict[int, tuple[Any, set[str]]] = {}
        for path, value in find(values, self._handler_class):
            found.setdefault(id(value), (value, set()))[1].add(repr(path))

        # Modules come first, then optimizers, then the rest, since each may refer to the earlier
        # ones.
        def order(entry: tuple[Any, set[str]]) -> tuple[bool, bool, str]:
            value, paths = entry
            return not isinstance(value, nn.Module), not isinstance(value, Optimizer), min(paths)

        return sorted(found.values(), key=order)

    def _references_in(self, values: dict[str, Any]) -> References:
        references = References()
        references.add("state", self)
        for index, (value, _) in enumerate(self._stateful_in(values)):
            stored.add_parts(references, index, value)
        return references

    def _handler_class(self, value: object) -> Callable[[Any], StateHandler] | None:
        for kind, handler_class in self._registry:
            if isinstance(value, kind):
                return handler_class
        # Update these in place, since a deep copy of a scheduler would control a copy of the
        # optimizer.
        if hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict"):
            return StateDictHandler
        return None

    def _handler_of(self, value: object) -> StateHandler:
        if id(value) not in self._handlers:
            handler = (self._handler_class(value) or StateDictHandler)(value)
            if not isinstance(handler, StateDictHandler):  # A StateDictHandler has saved already.
                handler.save()
            self._handlers[id(value)] = handler
        return self._handlers[id(value)]

    def _sharded_handlers(self) -> list[ShardedOptimizerHandler]:
        found = (each for each, _ in self._stateful_in(self._values()))
        handlers = (self._handler_of(each) for each in found if isinstance(each, ShardedBase))
        return [each for each in handlers if isinstance(each, ShardedOptimizerHandler)]


def _reset_transient_state(value: Any) -> None:
    """Reset what no state dict holds: a sampler's share, gradients, or a GradScaler's step."""
    if isinstance(value, ElasticSampler):
        value.reset()
    elif isinstance(value, nn.Module):
        drop_gradients(value.parameters())
    else:
        forget_unscaling(value)


class _LocalValues:
    """Finds and remembers the values that cannot be copied, such as a log writer.

    They stay local: `restore` and `sync` leave them unchanged on each rank.
    """

    def __init__(self) -> None:
        self._by_id: dict[int, object] = {}
        self._reported: set[str] = set()

    def attempt(self, copier: _Copier, values: dict[str, Any], references: References) -> Any:
        """Return `copier(values, references)`, after adding what it fails on to `references`."""
        self.add_to(references)
        with contextlib.suppress(Exception):
            return copier(values, references)
        for name, value in values.items():
            self._isolate(copier, value, (name,), references, {id(values)})
        return copier(values, references)

    def add_to(self, references: References) -> None:
        """Let copies refer to the local values that are known so far."""
        for key, value in self._by_id.items():
            references.add(("local", key), value)

    def paths_in(self, values: dict[str, Any]) -> list[Path]:
        """Return the paths of the local values."""
        return [path for path, _ in self._find(values)]

    def forget_all_but(self, values: dict[str, Any]) -> None:
        """Forget the local values that the script has replaced."""
        self._by_id = {id(value): value for _, value in self._find(values)}

    def _find(self, values: dict[str, Any]) -> Iterable[tuple[Path, Any]]:
        return find(values, lambda each: id(each) in self._by_id) if self._by_id else ()

    def _isolate(
        self, copier: _Copier, value: object, path: Path, references: References, seen: set[int]
    ) -> None:
        """Mark the smallest parts of `value` on which `copier` fails as local."""
        if id(value) in seen or _failure_of(copier, value, references) is None:
            return
        seen.add(id(value))
        for key, child in children_of(value):
            self._isolate(copier, child, (*path, key), references, seen)
        if (failure := _failure_of(copier, value, references)) is None:
            return
        self._by_id[id(value)] = value
        references.add(("local", id(value)), value)
        label = f"state.{path[0]}" + "".join(f"[{key!r}]" for key in path[1:])
        if label not in self._reported:
            self._reported.add(label)
            warnings.warn(
                f"{label}, a {type(value).__name__}, cannot be copied ({failure}). It stays local: "
                "restore and sync leave it as it is on each rank",
                stacklevel=1,
            )


def _refer_to_own(references: References, own: dict[str, Any], paths: Iterable[Path]) -> None:
    """Map the root's local values to this rank's values at the same paths, or else to None."""
    for index, path in enumerate(paths):
        with contextlib.suppress(LookupError, TypeError):
            references.add(("local", index), functools.reduce(operator.getitem, path, own))


def _keep_own(values: dict[str, Any], own: dict[str, Any], paths: Iterable[Path]) -> None:
    """Put into `values` what `own` has at these paths."""
    for path in paths:
        with contextlib.suppress(LookupError, TypeError):  # One of them lacks this path.
            _graft(values, own, path)


def _graft(target: Any, source: Any, path: Path) -> Any:
    key, rest = path[0], path[1:]
    child = _graft(target[key], source[key], rest) if rest else source[key]
    if not isinstance(target, tuple):
        target[key] = child
        return target
    items = [child if index == key else each for index, each in enumerate(target)]
    return getattr(type(target), "_make", type(target))(items)  # A named tuple has `_make`.


def _failure_of(copier: _Copier, value: object, references: References) -> str | None:
    try:
        copier(value, references)
    except Exception as error:
        # Running out of memory does not show that the value cannot be copied.
        if torch.is_tensor(value) or isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError)):
            raise
        return repr(error)
    return None
