"""Horovod.jl's operations, in real jobs. The assertions are those of the programs in ranks/."""

import re
import subprocess
import sys

import pytest
from julia_harness import (
    HANG_GUARD,
    HERE,
    assert_success,
    environment,
    julia,
    run_alone,
    run_job,
)
from launcher_harness import CHECKOUT, lines_of, run

RANKS = HERE / "ranks"


def assert_tests_pass(result, ranks):
    assert_success(result)
    assert result.stdout.count(b"Test Summary:") == ranks


def test_collectives_give_what_plain_julia_computes(tmp_path):
    assert_tests_pass(run_job(2, "--compile=min", RANKS / "collectives.jl", tmp_path), 2)


@pytest.mark.parametrize("shm", ["1", pytest.param("0", id="gloo")])
def test_waits_let_tasks_and_the_garbage_collector_run(shm, tmp_path):
    program = "--compile=min", "--threads=3", RANKS / "concurrency.jl", tmp_path
    assert_tests_pass(run_job(2, *program, HOROVOD_SHM=shm), 2)


def test_a_julia_rank_and_a_python_rank_work_together():
    in_julia = """
        import Horovod
        Horovod.init()
        x = Float32[10row + column for row in 1:3, column in 1:2]
        second = Horovod.allreduce_async(x; name="second", op=max)
        println(Horovod.allreduce(x; name="first", op=+))
        println(fetch(second))
        println(Horovod.allgather(x; name="rows"))
        println(Horovod.grouped_allreduce((x, 3); name="group", op=+)[2])
        Horovod.send(x, 1; name="letter")
    """
    in_python = """if True:
        import horovod.torch as hvd, torch
        hvd.init()
        x = torch.tensor([[1.0, 2, 3], [40, 50, 60]])
        print(hvd.allreduce(x, name="first", op=hvd.Sum).tolist())
        hvd.allreduce(x, name="second", op=hvd.Max)
        hvd.allgather(x[:1], name="rows")
        hvd.grouped_allreduce([x, torch.tensor(4)], name="group", op=hvd.Sum)
        hvd.recv(x, 0, name="letter")
        print(x.tolist())
    """
    choose = 'if [ "$HOROVOD_RANK" = 1 ]; then exec "$1" -c "$2"; fi; shift 2; exec "$@"'
    command = ["sh", "-c", choose, "sh", sys.executable, in_python]
    command += julia("--compile=min", "-e", in_julia)
    result = run("-np", "2", *command, env=environment(), timeout=HANG_GUARD)
    assert_success(result)
    assert lines_of(result.stdout, 0) == [
        b"Float32[12.0 52.0; 23.0 72.0; 34.0 92.0]",
        b"Float32[11.0 40.0; 21.0 50.0; 31.0 60.0]",
        b"Float32[11.0 12.0 1.0; 21.0 22.0 2.0; 31.0 32.0 3.0]",
        b"7",
    ]
    assert lines_of(result.stdout, 1) == [
        b"[[12.0, 23.0, 34.0], [52.0, 72.0, 92.0]]",
        b"[[11.0, 21.0, 31.0], [12.0, 22.0, 32.0]]",
    ]


def test_the_structs_are_laid_out_as_the_c_compiler_does(tmp_path):
    listing = run_alone(
        "--compile=min",
        "-e",
        """
        import Horovod
        for (name, T) in (:hvd_init_options => Horovod.CInitOptions, :hvd_layout => Horovod.CLayout,
                          :hvd_tensor => Horovod.CTensor, :hvd_options => Horovod.COptions)
            println("sizeof($name) == $(sizeof(T))")
            for (index, field) in enumerate(fieldnames(T))
                println("offsetof($name, $field) == $(fieldoffset(T, index))")
                println("sizeof((($name*)0)->$field) == $(sizeof(fieldtype(T, index)))")
            end
        end
        for op in instances(Horovod.ReduceOp)
            println("HVD_$(uppercase(string(op))) == $(Int(op))")
        end
        """,
    )
    assert_success(listing)
    claims = listing.stdout.decode().splitlines()
    assert len([claim for claim in claims if re.fullmatch(r"sizeof\(\w+\) == \d+", claim)]) == 4
    source = tmp_path / "layout.c"
    checks = "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)
    source.write_text(f"#include <hvd.h>\n{checks}")
    headers = CHECKOUT / "runtime/include"
    subprocess.run(["cc", "-std=c11", "-fsyntax-only", "-I", headers, source], check=True)
