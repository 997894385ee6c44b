"""Which CPUs the ranks run on."""

import ast
import os

import pytest
from launcher_harness import lines_of, python, run

ALLOWED = os.sched_getaffinity(0)
SHOW_MASK = "say(os.sched_getaffinity(0))"


def masks(*options, source=SHOW_MASK, variables=(), **how):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("OMP_")}
    environment.update(variables)
    result = run("-np", "2", *options, *python(source), env=environment, **how)
    assert result.returncode == 0, result.stderr
    return [ast.literal_eval(lines_of(result.stdout, rank)[0].decode()) for rank in range(2)]


def are_apart(first, second):
    return first | second <= ALLOWED and (len(ALLOWED) == 1 or not first & second)


def test_ranks_are_not_bound_unless_asked():
    assert masks() == [ALLOWED, ALLOWED]


@pytest.mark.parametrize("hosts", ["localhost:2", "localhost:1,127.0.0.1:1"])
@pytest.mark.parametrize("binding", ["core", "numa"])
def test_bound_ranks_share_no_cpu(binding, hosts):
    assert are_apart(*masks("--bind-to", binding, "-H", hosts))


def test_binding_stays_within_the_mask_of_the_launcher():
    one = {max(ALLOWED)}
    assert masks("--bind-to", "core", preexec_fn=lambda: os.sched_setaffinity(0, one)) == [one, one]


def test_openmp_does_not_pile_the_ranks_onto_one_core():
    openmp = {
        "source": f"import ctypes; ctypes.CDLL('libgomp.so.1'); {SHOW_MASK}",
        "variables": {"OMP_PROC_BIND": "true", "OMP_PLACES": "threads"},
    }
    assert are_apart(*masks(**openmp))
    assert masks("--bind-to", "none", **openmp) == [ALLOWED, ALLOWED]
