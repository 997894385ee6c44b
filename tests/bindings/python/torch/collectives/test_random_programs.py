"""Random programs of collectives, against a one-process reference.

Every run draws the same programs. ROUNDEL_EXAMPLES=<n> draws that many new ones for each layout,
and --hypothesis-seed repeats such a run.
"""

import functools
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from random_programs import Input, Program, Step, run_program
from sample_tensors import DTYPES

import horovod.torch as hvd

EXAMPLES = os.environ.get("ROUNDEL_EXAMPLES")
KINDS = [
    "allreduce_async",
    "allreduce_async_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "allgather_async",
    "grouped_allgather_async",
    "broadcast_async",
    "broadcast_async_",
    "alltoall_async",
    "reducescatter_async",
    "grouped_reducescatter_async",
    "ring",
]
LAYOUTS = [
    *((slots, "shm") for slots in [(2,), (3,), (4,), (1, 1), (2, 1), (2, 2)]),
    *((slots, "gloo") for slots in [(2,), (3,)]),
]
seeds = st.integers(0, 2**16)


@st.composite
def inputs(draw, kind, op, scales):
    dtypes = [*DTYPES, torch.complex64, torch.complex128]
    if "reduce" in kind:
        if op in (hvd.Min, hvd.Max):
            dtypes = DTYPES
        if op == hvd.Average or scales != (1, 1):
            dtypes = [dtype for dtype in dtypes if dtype is not torch.bool]
    needs_rows = any(word in kind for word in ("gather", "alltoall", "scatter"))
    small = st.lists(st.integers(0, 5), min_size=int(needs_rows), max_size=4).map(tuple)
    long = st.tuples(st.integers(1, 9), st.sampled_from([63, 1025, 9001]))
    return Input(draw(st.sampled_from(dtypes)), draw(small | long))


@st.composite
def steps(draw, rank_lists, index):
    kind = draw(st.sampled_from(KINDS))
    ops = [hvd.Sum, hvd.Average] + [hvd.Min, hvd.Max, hvd.Product] * ("allreduce" in kind)
    op, scales = draw(st.sampled_from(ops)), draw(st.sampled_from([(1, 1), (2, 1), (1, 4), (2, 2)]))
    group = st.lists(inputs(kind, op, scales), min_size=1, max_size=4 if "grouped" in kind else 1)
    # Later programs use the same names for other operations.
    name = draw(st.sampled_from([f"step{index}", None]))
    ranks = draw(st.sampled_from(rank_lists))
    return Step(kind, ranks, tuple(draw(group)), op, scales, name, draw(seeds))


@st.composite
def programs(draw, size):
    subsets = st.sets(st.sampled_from(range(size)), min_size=1).map(sorted).map(tuple)
    rank_lists = [tuple(range(size)), *draw(st.lists(subsets, max_size=3))]
    count = draw(st.integers(1, 12))
    return Program(tuple(draw(steps(rank_lists, index)) for index in range(count)), draw(seeds))


@pytest.mark.parametrize(
    ("slots", "transport"),
    LAYOUTS,
    ids=[f"{transport}-{'+'.join(map(str, slots))}ranks" for slots, transport in LAYOUTS],
)
def test_every_rank_gets_what_one_process_computes(shared_job, slots, transport):
    job = shared_job(slots, transport)

    @given(programs(job.size))
    @settings(
        max_examples=int(EXAMPLES or 12),
        derandomize=not EXAMPLES,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
        # Each failure costs a new job, so a shorter program is sought only on request.
        phases=[Phase.generate, Phase.shrink] if EXAMPLES else [Phase.generate],
    )
    def check(program):
        job.call(functools.partial(run_program, program))

    check()
