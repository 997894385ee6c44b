"""The check that stops scripts/wheel if a binary needs more than the wheel's tag promises."""

import pytest
from installing import CHECKOUT, run


@pytest.fixture
def check(monkeypatch, tmp_path):
    """Compiles a library with the system's compiler, and checks it against a version of glibc."""
    monkeypatch.syspath_prepend(CHECKOUT / "scripts/lib")
    from wheels import runtimes

    def compile_and_check(source, glibc, *options):
        tmp_path.joinpath("library.cc").write_text(source)
        run("c++", "-shared", "-fPIC", "-o", "library.so", "library.cc", *options, cwd=tmp_path)
        runtimes.check(tmp_path, glibc)

    return compile_and_check


def test_a_function_of_a_later_glibc_is_refused(check):
    source = 'extern "C" int gettid(); int thread() { return gettid(); }'
    check(source, "2.30")
    with pytest.raises(SystemExit, match=r"library\.so needs GLIBC_2\.30"):
        check(source, "2.28")


def test_a_folder_of_the_build_in_the_run_path_is_refused(check):
    check("int value;", "2.28", "-Wl,-rpath,$ORIGIN")
    with pytest.raises(SystemExit, match=r"needs the run path \$ORIGIN:/build"):
        check("int value;", "2.28", "-Wl,-rpath,$ORIGIN:/build")


def test_the_systems_libstdcxx_is_refused(check):
    with pytest.raises(SystemExit, match=r"library\.so needs libstdc\+\+\.so\.6"):
        check("int* allocate() { return new int; }", "2.28")
