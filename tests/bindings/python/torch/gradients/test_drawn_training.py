"""Drawn training programs end as in one process, or raise on all ranks if they have a mistake.

Every run draws the same programs. ROUNDEL_EXAMPLES=<n> draws that many new ones for each layout,
and ROUNDEL_SEED=<seed> says with which to begin.
"""

import functools
import os
import random

import pytest
from drawn_programs import describe, draw_program
from drawn_training import check_on_rank, prepare_rank, trace_in_one_process

import horovod.torch as hvd

EXAMPLES = os.environ.get("ROUNDEL_EXAMPLES")


@pytest.mark.parametrize("size", [2, 3], ids="{}ranks".format)
def test_a_program_ends_as_in_one_process_or_its_mistake_is_reported(shared_job, size):
    job = shared_job((size,), "shm")
    job.call(prepare_rank)
    first = int(os.environ.get("ROUNDEL_SEED", random.randrange(10**9) if EXAMPLES else 0))
    for seed in range(first, first + int(EXAMPLES or 40)):
        program = draw_program(seed, size)
        # One call for each program: a hang then names its program, and a rank that should raise
        # cannot be freed by another rank's next program.
        try:
            job.call(functools.partial(check_on_rank, program, trace_in_one_process(program)))
        except pytest.fail.Exception as failure:
            message = f"ROUNDEL_SEED={seed} draws\n{describe(program)}\n{failure}"
            raise pytest.fail.Exception(message, pytrace=False) from None
        if program.mistake:  # The error may have left operations unfinished.
            job.call(lambda: (hvd.shutdown(), hvd.init()))
