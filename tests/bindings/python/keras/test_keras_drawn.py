"""Drawn Keras programs end as in one process, or their mistake is reported.

Every run draws the same programs. ROUNDEL_EXAMPLES=<n> draws that many new ones for each test, and
ROUNDEL_SEED=<seed> says with which to begin.
"""

import functools
import os
import random

import pytest
from keras_drawn_fits import check_fit, draw_fit
from keras_drawn_loops import check_loop, draw_loop
from keras_stack import BACKENDS, HAS_XLA

EXAMPLES = os.environ.get("ROUNDEL_EXAMPLES")
KINDS = {"fit": (draw_fit, check_fit, 4), "loop": (draw_loop, check_loop, 12)}


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)], ids="{}ranks".format)
@pytest.mark.parametrize("framework", BACKENDS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_program_ends_as_in_one_process(keras_job, kind, framework, size):
    job, (draw, check, count) = keras_job(framework, size), KINDS[kind]
    # Each backend gets other programs.
    usual = 1000 * BACKENDS.index(framework)
    first = int(os.environ.get("ROUNDEL_SEED", random.randrange(10**9) if EXAMPLES else usual))
    for seed in range(first, first + int(EXAMPLES or count)):
        program = draw(random.Random(seed), size, framework, HAS_XLA)
        try:
            job.call(functools.partial(check, program))
        except pytest.fail.Exception as failure:
            message = f"ROUNDEL_SEED={seed} draws\n{program}\n{failure}"
            raise pytest.fail.Exception(message, pytrace=False) from None
