"""The other ways to install, each with the real pip."""

import pytest
from installing import CHECKOUT, Environment

pytestmark = pytest.mark.slow


def install_from_source(folder, source):
    environment = Environment(folder / "venv")
    variables = {"HOROVOD_WITH_MXNET": "1", "HOROVOD_WITHOUT_GLOO": "1"}
    environment.pip("install", source, variables=variables)
    environment.borrow_frameworks()
    return environment


def test_an_install_from_a_git_url_trains(tmp_path):
    install_from_source(tmp_path, f"git+{CHECKOUT.as_uri()}").train()


def test_an_install_from_the_sdist_trains(dist, tmp_path):
    (sdist,) = dist.glob("*.tar.gz")
    install_from_source(tmp_path, sdist).train()


def test_horovods_usual_command_picks_our_wheels_and_both_frameworks_train(dist, tmp_path):
    environment = Environment(tmp_path / "venv")
    words = "install", "--no-compile", "-f", "dist", "-f", "dist/compat", "horovod[all-frameworks]"
    variables = {"HOROVOD_WITH_TENSORFLOW": "1", "HOROVOD_WITH_TORCH": "1"}
    output = environment.pip(*words, variables=variables, cwd=dist.parent)
    assert "horovod-0.28.1+roundel." in output.partition("Successfully installed")[2]
    assert "mxnet" not in environment.pip("freeze")
    environment.pip("install", "--no-compile", "--no-deps", "mlxtend")
    environment.train("pytorch_mnist.py")
    environment.train("tensorflow2_mnist.py")
