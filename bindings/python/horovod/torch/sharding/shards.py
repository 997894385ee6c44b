"""This rank's shard of each parameter: its state, its master copy, and its update."""

from __future__ import annotations

import copy
from typing import Any, Callable, Iterable, Mapping, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from horovod.common.life_cycle import count_shutdowns, is_elastic
from horovod.common.process_sets import ProcessSet, place_in
from horovod.torch.buffers import dense
from horovod.torch.collectives.call import gather_into
from horovod.torch.optimizer_state import options_of
from horovod.torch.overlap import find_overlap
from horovod.torch.sharding.engine import Engine
from horovod.torch.sharding.pieces import (
    WHOLE,
    Piece,
    Place,
    check_groups,
    copy_to_host,
    cut,
    from_plain,
    join,
    to_plain,
)

SCOPE = "sharded"


class Version(NamedTuple):
    """The version of the state. Pieces belong together only if their versions are equal."""

    loads: int
    steps: int
    was_broadcast: bool = False  # So that a new worker's initial state never passes for the job's.


class Source(NamedTuple):
    """What a state was loaded from. One rank can read all other ranks' pieces from it."""

    read: Callable[[Place], Piece]
    identity: str | None = None


class Storage(NamedTuple):
    """The device and the type in which shards are updated."""

    offload: bool
    master_weights: bool

    def convert(self, values: Tensor) -> Tensor:
        """Return `values` on that device and in that type, without a copy if possible."""
        if self.needs_master(values) or (self.offload and not values.is_cpu):
            return self.allocate(values, len(values)).copy_(values)
        return values

    def allocate(self, like: Tensor, count: int) -> Tensor:
        """Allocate `count` elements on that device and in that type."""
        dtype = torch.float32 if self.needs_master(like) else like.dtype
        if self.offload:
            return torch.empty(count, dtype=dtype, device="cpu", pin_memory=like.is_cuda)
        return like.detach().new_empty(count, dtype=dtype)

    def needs_master(self, weights: Tensor) -> bool:
        """Return whether `weights` need a float32 copy, or small updates would be rounded away."""
        return self.master_weights and weights.dtype in (torch.bfloat16, torch.float16)


class Shards:
    """This rank's sharded state. `groups` and `state` are shared with the user's optimizer."""

    def __init__(
        self, visible: Optimizer, engine: Engine, storage: Storage, process_set: ProcessSet
    ) -> None:
        self.groups, self.state = visible.param_groups, visible.state
        self.storage, self.process_set = storage, process_set
        self.kind = type(engine.optimizer).__name__
        self.place, self._shutdowns = self.current_place(), count_shutdowns()
        self.version = Version(0, 0)
        self.source: Source | None = None  # Kept until the next step.
        self.consolidated: tuple[Version, Piece] | None = None
        self.engine = engine
        self._masters: dict[Tensor, Tensor] = {}

    def parameters(self) -> list[Tensor]:
        """Return the parameters of all groups."""
        return [parameter for group in self.groups for parameter in group["params"]]

    def current_place(self) -> Place:
        """Return this rank's current place in the set. A rank outside the set works alone."""
        return Place(*place_in(self.process_set)) if self.process_set.included() else WHOLE

    def check_place(self) -> None:
        """Raise if the job has changed since the state was sharded."""
        was_reset = is_elastic() and self._shutdowns != count_shutdowns()
        if was_reset or self.place != self.current_place():
            raise RuntimeError(
                "The job's ranks have changed since this ShardedOptimizer divided its state. "
                "Put it in the hvd.elastic.TorchState, or load a checkpoint"
            )

    @torch.no_grad()
    def step(self, gradients: Mapping[Tensor, Tensor]) -> None:
        """Update this rank's shards from `gradients`, and then allgather the weights."""
        self.check_place()
        check_separate(gradients)
        self.source = self.consolidated = None
        flats = {each: dense(each.detach()).view(-1) for each in gradients}
        own = {each: flat[self.place.shard_of(len(flat))] for each, flat in flats.items()}
        working = {each: self._working_copy(each, own[each]) for each in gradients}
        stand_ins = {each: working[each].detach().requires_grad_() for each in gradients}
        for each, gradient in gradients.items():
            stand_ins[each].grad = self.storage.convert(gradient)
        self.version = self.version._replace(steps=self.version.steps + 1)
        self.engine.step(self.groups, stand_ins, self.state)
        for each, gradient in gradients.items():
            _copy_if_kept(gradient, self.state.get(each, {}))

        for each in gradients:
            if working[each] is not own[each]:
                own[each].copy_(working[each])
        if self.place.size > 1:
            self._gather(own, flats)
        for each, flat in flats.items():
            if flat.data_ptr() != each.data_ptr():
                each.copy_(flat.view(each.shape))

    def describe(self) -> Piece:
        """Return this rank's piece. Its tensors are not copies, so the next step changes them."""
        parameters = self.parameters()
        index_of = {each: index for index, each in enumerate(parameters)}
        return Piece(
            place=(self.place.position, self.place.size),
            shapes=[list(each.shape) for each in parameters],
            groups=[
                {**options_of(group), "params": [index_of[each] for each in group["params"]]}
                for group in self.groups
            ],
            state={index_of[each]: self.state[each] for each in parameters if each in self.state},
            masters={
                index_of[each]: self._masters[each] for each in parameters if each in self._masters
            },
            extras=self.engine.extras(self.groups),
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the plain optimizer's state dict, or raise unless this rank has all of it."""
        own = self.describe()
        if self.place == WHOLE or (not own["state"] and not own["masters"]):
            return to_plain(own)
        if self.consolidated is None or self.consolidated[0] != self.version:
            raise RuntimeError(
                "This rank has only a part of the optimizer's state. On every rank, call "
                "optimizer.save_checkpoint(folder), or optimizer.consolidate_state_dict() before "
                "rank 0 calls state_dict()"
            )
        return to_plain({**self.consolidated[1], "groups": own["groups"]})

    def load_state_dict(self, state_dict: Any) -> None:
        """Keep this rank's part of a plain optimizer's state, or raise ValueError."""
        whole = from_plain(state_dict, self.describe())
        self.load(Source(lambda place: join([cut(whole, place)])))

    def copy_groups(self) -> list[dict[str, Any]]:
        """Return a deep copy of the groups of `describe`."""
        return copy_to_host({**self.describe(), "state": {}, "masters": {}})["groups"]

    def load(self, source: Source) -> None:
        """Take this rank's piece from `source`, or raise and change nothing."""
        piece = source.read(self.current_place())
        self.adopt(piece, self.version._replace(loads=self.version.loads + 1))
        self.source = source

    def adopt(self, piece: Piece, version: Version) -> None:
        """Load `piece` without copying its tensors, or raise and change nothing."""
        check_groups(piece["groups"], self.groups)
        parameters = self.parameters()
        for index, (shape, parameter) in enumerate(zip(piece["shapes"], parameters)):
            if shape != list(parameter.shape):
                raise ValueError(
                    f"The state is for another model: its parameter {index} has the shape "
                    f"{shape}, but this optimizer's has {list(parameter.shape)}"
                )
        # `load_state_dict` moves each state to the device and the type of its stand-in.
        samples = {each: self.storage.allocate(each, 0) for each in parameters}
        as_plain = copy.deepcopy({**piece["extras"], "param_groups": piece["groups"]})
        as_plain["state"] = {**piece["state"], **as_plain.get("state", {})}
        options, state = self.engine.interpret(self.groups, samples, as_plain)
        masters = {
            parameters[index]: self.storage.allocate(parameters[index], len(each)).copy_(each)
            for index, each in piece["masters"].items()
            if self.storage.needs_master(parameters[index])
        }

        for group, loaded in zip(self.groups, options):
            for key, value in loaded.items():
                # A learning rate that is a tensor stays on its device.
                stays = isinstance(value, Tensor) and isinstance(group.get(key), Tensor)
                group[key] = group[key].copy_(value) if stays else value
        self.state.clear()
        self.state.update(state)
        self._masters, self.version, self.source = masters, version, None
        self.place, self._shutdowns = Place(*piece["place"]), count_shutdowns()

    def _working_copy(self, parameter: Tensor, own: Tensor) -> Tensor:
        present = self.storage.convert(own)
        if not self.storage.needs_master(own):
            return present
        master = self._masters.setdefault(parameter, present)
        if master is not present:
            # The script may have loaded, broadcast or clamped the weights since the last step.
            torch.where(master.to(own.dtype) == present, master, present, out=master)
        return master

    def _gather(self, own: Mapping[Tensor, Tensor], flats: Mapping[Tensor, Tensor]) -> None:
        by_device: dict[torch.device | None, list[Tensor]] = {}
        for each in flats:
            by_device.setdefault(None if each.is_cpu else each.device, []).append(each)
        for group in by_device.values():
            shards, wholes = [own[each] for each in group], [flats[each] for each in group]
            gather_into(SCOPE, "weights", shards, wholes, self.process_set).run()


def check_separate(parameters: Iterable[Tensor]) -> None:
    """Raise ValueError if parameters share memory, since their updates would undo each other."""
    if (shape := find_overlap(parameters)) is not None:
        raise ValueError(
            f"A parameter of shape {shape} shares memory with another, so ShardedOptimizer cannot "
            "update them apart. Tie weights by using one Parameter in both places, or use "
            "hvd.DistributedOptimizer"
        )


def _copy_if_kept(gradient: Tensor, state: dict[str, Any]) -> None:
    """Copy any state that aliases `gradient`, since the next gradient may reuse its memory."""
    for key, value in state.items():
        if isinstance(value, Tensor) and value.data_ptr() == gradient.data_ptr():
            state[key] = value.clone()
