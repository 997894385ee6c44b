"""A build on a system that lacks something."""

import re
import shutil

from installing import CHECKOUT, attempt


def packages_asked_for(folder, *options, **variables):
    command = shutil.which("cmake"), "-S", CHECKOUT, "-B", folder, "-G", "Ninja", *options
    result = attempt(*command, variables=variables)
    assert result.returncode != 0
    assert result.stdout.count("CMake Error") == 1, result.stdout
    return re.search(r"sudo apt-get install (.*)", result.stdout)[1].split()


def test_one_message_names_every_missing_library(tmp_path):
    hidden = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("Gloo", "yaml-cpp")]
    asked = packages_asked_for(tmp_path, *hidden, PKG_CONFIG_LIBDIR=str(tmp_path))
    assert asked == [
        "libgloo-dev",
        "libhwloc-dev",
        "libpmix-dev",
        "libssh2-1-dev",
        "libyaml-cpp-dev",
    ]


def test_without_a_compiler_it_names_all_that_a_build_takes(tmp_path):
    asked = packages_asked_for(tmp_path, CXX="/no/such/compiler")
    assert {"g++", "libgloo-dev", "python3-dev"} <= set(asked)
    assert attempt("dpkg-query", "--show", *asked).returncode == 0
