"""Programs of collectives as plain data: how a rank runs one, and what one process expects."""

import random
from typing import NamedTuple, Optional, Tuple

import torch
from registered_sets import registered
from sample_tensors import INTEGERS, assert_same

import horovod.torch as hvd


class Input(NamedTuple):
    dtype: torch.dtype
    shape: Tuple[int, ...]


class Step(NamedTuple):
    kind: str  # A function of hvd, or "ring" for send and recv.
    ranks: Tuple[int, ...]
    inputs: Tuple[Input, ...]
    op: int
    scales: Tuple[int, int]
    name: Optional[str]
    seed: int  # For the values, the strides, the root, the splits and uneven rows.

    def random(self, *purpose):
        return random.Random(repr((self.seed, *purpose)))

    def root(self):
        return self.random("root").choice(self.ranks)

    def splits(self, rank):
        return self.random("splits", rank).choices(range(4), k=len(self.ranks))

    def values(self, rank):
        """So small that four ranks' sums and products are exact, in any order and type."""
        generator, tensors = torch.Generator().manual_seed(self.seed * 4 + rank), []
        for dtype, (*shape,) in self.inputs:
            if "allgather" in self.kind:
                shape[0] = self.random("rows", rank, len(tensors)).randint(0, shape[0])
            elif "alltoall" in self.kind:
                shape[0] = sum(self.splits(rank)) + shape[0] % 2
            low, high = {torch.bool: (0, 2), torch.uint8: (0, 3)}.get(dtype, (-2, 3))
            real, imaginary = torch.randint(low, high, (2, *shape), generator=generator)
            tensors.append((real + 1j * imaginary if dtype.is_complex else real).to(dtype))
        return tensors


class Program(NamedTuple):
    steps: Tuple[Step, ...]
    order_seed: int


def expected_results(step, rank):
    """One tensor for each input, computed without Horovod."""
    position, members = step.ranks.index(rank), len(step.ranks)

    def result_of(inputs):
        if "allgather" in step.kind:
            return torch.cat(inputs)
        if "broadcast" in step.kind:
            return inputs[step.ranks.index(step.root())]
        if step.kind == "ring":
            return inputs[position - 1]
        if "alltoall" in step.kind:
            splits = map(step.splits, step.ranks)
            return torch.cat([x[: sum(s)].split(s)[position] for x, s in zip(inputs, splits)])
        whole = reduce(torch.stack(inputs), step.op, *step.scales)
        return whole.tensor_split(members)[position] if "scatter" in step.kind else whole

    return [result_of(inputs) for inputs in zip(*map(step.values, step.ranks))]


def reduce(inputs, op, prescale, postscale):
    dtype, members = inputs.dtype, len(inputs)
    wide = prescale * inputs.to(torch.complex128 if dtype.is_complex else torch.float64)
    combine = {hvd.Min: torch.amin, hvd.Max: torch.amax, hvd.Product: torch.prod}.get(op, torch.sum)
    result, divisor = combine(wide, 0), members if op == hvd.Average else 1
    if dtype not in INTEGERS:
        return (postscale * result / divisor).to(dtype)
    # All but an average wrap, and scaling stops at the type's limits.
    wrapped = result if op == hvd.Average else result.long().to(dtype).double()
    limits = torch.iinfo(dtype)
    return (
        (postscale * wrapped / divisor).trunc().clamp(limits.min * 1.0, limits.max * 1.0).to(dtype)
    )


def with_random_strides(tensor, chance):
    order = chance.sample(range(tensor.dim()), tensor.dim())
    gap, offset = chance.choice([1, 1, 2]), chance.randrange(3)
    strides, span = [0] * tensor.dim(), gap
    for dimension in order:
        strides[dimension], span = span, span * max(1, tensor.shape[dimension])
    return tensor.new_zeros(offset + span).as_strided(tensor.shape, strides, offset).copy_(tensor)


def start(step, tensors, process_set):
    """Returns the handles, of which the first gives the results."""
    options = {"name": step.name, "process_set": process_set}
    if step.kind == "ring":
        (tensor,), position = tensors, process_set.rank()
        following = step.ranks[(position + 1) % len(step.ranks)]
        received = hvd.recv_async(torch.empty_like(tensor), step.ranks[position - 1], **options)
        return received, hvd.send_async(tensor, following, **options)
    if "reduce" in step.kind:
        options.update(op=step.op, prescale_factor=step.scales[0], postscale_factor=step.scales[1])
    elif "broadcast" in step.kind:
        options.update(root_rank=step.root())
    elif "alltoall" in step.kind:
        options.update(splits=step.splits(hvd.rank()))
    return (getattr(hvd, step.kind)(tensors if "grouped" in step.kind else tensors[0], **options),)


def in_own_order(steps, chance):
    """Shuffled, but for those without a name, which match by their order."""
    unnamed = (step for step in steps if step.name is None)
    return [step if step.name else next(unnamed) for step in chance.sample(steps, len(steps))]


def run_program(program):
    """Runs this rank's part, and compares its results."""
    rank, everybody = hvd.rank(), tuple(range(hvd.size()))
    chance = random.Random(program.order_seed * 4 + rank)
    rank_lists = sorted({step.ranks for step in program.steps} - {everybody})
    with registered(*rank_lists) as sets:
        process_sets = {everybody: hvd.global_process_set, **dict(zip(rank_lists, sets))}
        own_steps = [step for step in program.steps if rank in step.ranks]
        for _ in range(2):  # The second pass finds the names in the cache.
            pending = []
            for step in in_own_order(own_steps, chance):
                tensors = [with_random_strides(each, chance) for each in step.values(rank)]
                pending.append((step, tensors, start(step, tensors, process_sets[step.ranks])))
            for step, tensors, handles in chance.sample(pending, len(pending)):
                outcome, *_ = map(hvd.synchronize, handles)
                check(step, tensors, outcome)


def check(step, tensors, outcome):
    results = list(outcome[: len(tensors)]) if isinstance(outcome, tuple) else [outcome]
    expected = expected_results(step, hvd.rank())
    if "reduce" in step.kind and step.op == hvd.Average:
        torch.testing.assert_close(results, expected)  # Exact for integers.
    else:
        assert_same(results, expected)
    assert_same(tensors, results if step.kind.endswith("_") else step.values(hvd.rank()))
