"""Writes the snapshot of a TorchState for --resume-dir, and loads it into another's objects."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, Sequence

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from horovod.common.durable import Writer
from horovod.torch.elastic.sampler import ElasticSampler
from horovod.torch.optimizer_state import optimizers_in, parameters_of
from horovod.torch.sharding.optimizer import ShardedBase
from horovod.torch.state_transfer import References, gpu_of, pack, unpack

FILE = "torch.pt"


def entry_of(value: Any, paths: set[str], whole: Any) -> dict[str, Any]:
    """Describe an object that is updated in place. `whole` is None, or from `pack_whole`."""
    return {
        "paths": sorted(paths),
        "description": _describe(value),
        "shapes": _shapes_in(value),
        "whole": whole,
    }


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


def pack_whole(value: object, earlier: References) -> Any:
    """Return a pickle of an object that refers to the `earlier` ones, or None if there is none."""
    with contextlib.suppress(Exception):
        return pack(value, earlier)
    return None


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
            torch.save({"objects": objects, "contents": pack(contents, references)}, stream)

    return write


def load(folder: Path, own: Sequence[tuple[Any, set[str]]], references: References) -> Any:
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
    unmatched, objects = list(own), []
    for index, entry in enumerate(stored["objects"]):
        at_path = [each for each in unmatched if each[1] & set(entry["paths"])]
        difference = _find_difference(entry, at_path[0][0]) if at_path else "nothing"
        unmatched = [each for each in unmatched if not at_path or each is not at_path[0]]
        if difference is None:
            objects.append(at_path[0][0])
        elif entry["whole"] is not None:
            data, tensors = entry["whole"]
            objects.append(unpack(data, tensors, references, gpu))
        else:
            raise ValueError(
                f"it is the state of another model: at {entry['paths'][0]} it has "
                f"{entry['description']}, and this script has {difference}"
            )
        add_parts(references, index, objects[-1])
    data, tensors = stored["contents"]
    return objects, unpack(data, tensors, references, gpu)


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
