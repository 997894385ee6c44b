"""Makes virtual environments outside the checkout, and trains in them."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
HANG_GUARD = 3600  # A build may have to start from nothing.


def attempt(*command, variables=None, cwd="/"):
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("HOROVOD_", "PYTHON", "VIRTUAL_ENV"))
    }
    return subprocess.run(
        list(map(str, command)),
        env={**inherited, **(variables or {})},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=HANG_GUARD,
        check=False,
    )


def run(*command, **options):
    result = attempt(*command, **options)
    assert result.returncode == 0, result.stdout[-6000:]
    return result.stdout


def in_scripts_shell(script, *arguments, **options):
    """Runs it with the functions and caches of the project's scripts."""
    common = CHECKOUT / "scripts/lib/common.sh"
    return run("bash", "-c", f'source "$0" && {script}', common, *arguments, **options)


def build_wheel(folder, *options, **variables):
    run(CHECKOUT / "scripts/wheel", *options, folder, variables=variables)
    (wheel,) = folder.glob("*.whl")
    return wheel


def assert_has_learnt(output):
    # Only rank 0 reports, so two jobs of one rank would report twice.
    (accuracy,) = re.findall(r"held-out images: ([\d.]+)%", output)
    assert float(accuracy) > 90


class Environment:
    def __init__(self, folder, python=sys.executable):
        self.folder, self.python = folder, folder / "bin/python"
        in_scripts_shell('"$uv" venv --quiet --seed --python "$@"', python, folder)
        self.site = next(folder.glob("lib/python*/site-packages"))

    def pip(self, *words, **options):
        return run(self.python, "-m", "pip", *words, **options)

    def borrow_frameworks(self):
        """From the tests' environment, since they take gigabytes. Its own packages come first."""
        self.site.joinpath("frameworks.pth").write_text(sysconfig.get_path("platlib"))

    def launch(self, *arguments, prefix=()):
        """Runs Python on two ranks, with nothing but this environment on the PATH."""
        command = ("horovodrun", "-np", "2", "python", *arguments)
        return run(*prefix, "env", f"PATH={self.python.parent}", *command)

    def train(self, example="pytorch_mnist.py", prefix=()):
        script = self.folder / example
        script.write_bytes(CHECKOUT.joinpath("examples", example).read_bytes())
        assert_has_learnt(self.launch(script, "--epochs", "2", prefix=prefix))
