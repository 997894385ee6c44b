"""What a user sees right after installing."""

import sys
import sysconfig

import pytest
from doc_snippets import snippets
from installing import attempt, run


def test_the_manuals_check_passes():
    (check,) = [each for each in snippets("install.md", "sh") if "--check-build" in each]
    path = {"PATH": sysconfig.get_path("scripts")}
    assert "[X] PyTorch" in run("/bin/sh", "-ec", check, variables=path)


@pytest.mark.parametrize(
    "record", ["horovod-0.28.1.dist-info", "horovod-0.28.1-py3.11.egg-info", "Horovod-0.28.1.egg"]
)
def test_the_original_beside_it_is_named(tmp_path, record):
    command = sys.executable, "-W", "error", "-c", "import horovod"
    variables = {"PYTHONPATH": str(tmp_path)}
    assert run(*command, variables=variables) == ""
    tmp_path.joinpath(record).mkdir()
    complaint = attempt(*command, variables=variables).stdout
    assert f"The original Horovod 0.28.1 is installed in {tmp_path}" in complaint
    assert "pip uninstall horovod roundel" in complaint
