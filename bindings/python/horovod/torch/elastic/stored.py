"""Writes the snapshot of a TorchState for --resume-dir, and loads it into another's objects."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, Sequence, Set, Tuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from horovod.common.durable import Writer
from horovod.torch.elastic.sampler import ElasticSampler
from horovod.torch.optimizer_state import optimizers_in, parameters_of
from horovod.torch.sharding.optimizer import ShardedBase
from horovod.torch.state_transfer import References, gpu_of, pack, unpack

FILE = "torch.pt"

# The objects of a state that are updated in place, each with its paths.
Stateful = Sequence[Tuple[Any, Set[str]]]


class Catalog:
    """Describes the objects of a state that are updated in place.

    A restarted script makes those again that it had made before it called the function. Any that
    it has added since are stored whole.
    """

    def __init__(self, first: Sequence[object]) -> None:
        self._first = list(first)
        self._key: object = None
        self._objects: list[object] = []  # While they are alive, their ids in the key are unique.
        self._entries: list[dict[str, Any]] = []

    def describe(self, stateful: Stateful, references: References) -> list[dict[str, Any]]:
        """Return an entry for each object. They are made anew only if the objects have changed."""
        key = [(id(value), paths) for value, paths in stateful], list(references.objects)
        if key != self._key:
            earlier, entries = References(), []
            earlier.add("state", references.objects["state"])
            for index, (value, paths) in enumerate(stateful):
                entries.append(self._entry_of(value, sorted(paths), earlier))
                add_parts(earlier, index, value)
            self._key, self._objects, self._entries = key, [each for each, _ in stateful], entries
        return self._entries

    def _entry_of(self, value: Any, paths: list[str], earlier: References) -> dict[str, Any]:
        is_first = any(value is each for each in self._first)
        try:
            whole = None if is_first else pack(value, earlier)
        except Exception as error:
            raise ValueError(
                f"--resume-dir cannot store {_label(paths[0])}, which training has put into the "
                f"state, and which cannot be pickled: {error}. Make it before you call the function"
            ) from error
        groups = value.param_groups if isinstance(value, Optimizer) else []
        return {
            "paths": paths,
            "description": _describe(value),
            "shapes": _shapes_in(value),
            "groups": [[earlier.name_of(each) for each in group["params"]] for group in groups],
            "whole": whole,
        }


def _label(path: str) -> str:
    """Return "state.nets" for the path "('nets', 0)"."""
    return "state." + path.split("'")[1]


def _describe(value: Any) -> str:
    if isinstance(value, ElasticSampler):
        order = f"shuffled with the seed {value.seed}" if value.shuffle else "in order"
        return f"an ElasticSampler of {len(value.dataset)} samples, {order}"
    if isinstance(value, ShardedBase):
        return f"a sharded {value._shards.kind}"
    return type(value).__name__


def _shapes_in(value: Any) -> list[list[int] | None]:
    """Return the shapes of an optimizer's parameters, which its `load_state_dict` ignores."""
    parameters = parameters_of(value) if isinstance(value, Optimizer) else []
    return [None if is_lazy(each) else list(each.shape) for each in parameters]


def add_parts(references: References, index: int, value: object) -> None:
    """Add an object that is updated in place, and its parts, so that they are never copied."""
    parts: list[tuple[object, object]] = [("", value)]
    if isinstance(value, nn.Module):
        parts += [*value.named_modules(), *value.named_parameters(), *value.named_buffers()]
    elif isinstance(value, Optimizer):
        inner = [value._shards.engine.optimizer] if isinstance(value, ShardedBase) else []
        parts += enumerate([*parameters_of(value), *optimizers_in(value), *inner])
    for name, part in parts:
        references.add((index, name), part)


def writer_of(
    objects: Sequence[dict[str, Any]], contents: object, references: References
) -> Writer:
    """Return a function that writes the file. Call this on the stream that took the snapshot."""
    gpu = gpu_of(references.objects.values())
    is_ready = torch.cuda.current_stream(gpu).record_event() if gpu != "cuda" else None

    def write(stream: Any) -> None:
        with contextlib.ExitStack() as stack:
            if is_ready is not None:  # On a stream of their own, the copies hold up no kernel.
                stack.enter_context(torch.cuda.device(gpu))
                stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
                torch.cuda.current_stream().wait_event(is_ready)
            data, tensors = pack(contents, references)
            torch.save({"objects": objects, "contents": (data, _of_one_type(tensors))}, stream)

    return write


def _of_one_type(tensors: list[Tensor]) -> list[Tensor]:
    """Copy the tensors that view another's memory as another type, which `torch.save` refuses."""
    types: dict[int, torch.dtype] = {}

    def is_alike(tensor: Tensor) -> bool:
        start = tensor.data_ptr() - int(tensor.storage_offset()) * tensor.element_size()
        return types.setdefault(start, tensor.dtype) == tensor.dtype

    return [each if is_alike(each) else each.clone() for each in tensors]


def load(folder: Path, own: Stateful, references: References) -> Any:
    """Return the stored objects as this process has them, and the contents.

    Args:
        folder: The commit.
        own: The objects of this process's state, with their paths.
        references: It gets the returned objects and their parts.

    Raises:
        ValueError: The stored objects are not those of `own`.
    """
    near = References()
    for index, (value, _) in enumerate(own):
        add_parts(near, index, value)
    gpu = gpu_of(near.objects.values()) if torch.cuda.is_available() else "cpu"

    def place(storage: Any, location: str) -> Any:
        return storage if "cpu" in (location, gpu) else storage.cuda(torch.device(gpu).index)

    stored = torch.load(folder / FILE, map_location=place, weights_only=False)
    objects = []
    for index, entry in enumerate(stored["objects"]):
        if entry["whole"] is not None:
            data, tensors = entry["whole"]
            objects.append(unpack(data, tensors, references, gpu))
        else:
            at_path = (value for value, paths in own if paths & set(entry["paths"]))
            objects.append(_adapt(next(at_path, None), entry, references))
        add_parts(references, index, objects[-1])
    data, tensors = stored["contents"]
    return objects, unpack(data, tensors, references, gpu)


def _adapt(value: Any, entry: dict[str, Any], references: References) -> Any:
    """Return the script's object, with the parameter groups that training had added to it."""
    if isinstance(value, Optimizer) and _describe(value) == entry["description"]:
        for names in entry["groups"][len(value.param_groups) :]:
            parameters: list[Any] = [references.objects.get(each) for each in names]
            if all(map(torch.is_tensor, parameters)):
                value.add_param_group({"params": [each.requires_grad_() for each in parameters]})
    if (difference := "nothing" if value is None else _find_difference(entry, value)) is not None:
        raise ValueError(
            f"it is the state of another model: as {_label(entry['paths'][0])} it has "
            f"{entry['description']}, and this script has {difference}"
        )
    return value


def _find_difference(entry: dict[str, Any], value: Any) -> str | None:
    if _describe(value) != entry["description"]:
        return _describe(value)
    theirs, ours = entry["shapes"], _shapes_in(value)
    if len(theirs) != len(ours):
        return f"one with {len(ours)} parameters in place of {len(theirs)}"
    for index, (stored, own) in enumerate(zip(theirs, ours)):
        if None not in (stored, own) and stored != own:
            return f"one whose parameter {index} has the shape {own} in place of {stored}"
    return None
