"""The snippets of docs/guides/julia.md run, and so does the benchmark's timer."""

from doc_snippets import snippets
from julia_harness import assert_success, run_job
from launcher_harness import CHECKOUT, lines_of

# Each has a module of its own, so that none leans on the variables of another.
RUN_EACH = """
    for path in ARGS
        home = Module()
        Core.eval(home, :(import Horovod))
        Base.include(home, path)
        println("ran ", path)
    end
"""


def test_every_snippet_of_the_manual_runs(tmp_path):
    paths = []
    for index, snippet in enumerate(snippets("guides/julia.md", "julia")):
        paths.append(tmp_path / f"snippet_{index}.jl")
        paths[-1].write_text(snippet)
    result = run_job(2, "--compile=min", "-e", RUN_EACH, *paths)
    assert_success(result)
    assert f"ran {paths[-1]}".encode() in lines_of(result.stdout, 1)


def test_the_timer_checks_and_reports_its_case():
    timer = CHECKOUT / "benchmarks/ranks/time_julia.jl"
    result = run_job(2, "--compile=min", timer, 2, "allreduce:400:3")
    assert_success(result)
    (line,) = lines_of(result.stdout, 0)
    word, case, *seconds = line.split()
    assert (word, case) == (b"result", b"allreduce:400:3")
    assert [float(each) > 0 for each in seconds] == [True, True]
