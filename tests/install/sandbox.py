"""Runs the wheel on another system's files, with only a Python from conda-forge beside them."""

import shutil

from installing import Environment, in_scripts_shell, run


def from_conda_forge(name, *packages):
    script = '[[ -d $cache/$1 ]] || create_from_conda_forge "$cache/$1" "${@:2}"; echo "$cache/$1"'
    return in_scripts_shell(script, name, *packages).splitlines()[-1]


class Sandbox:
    """A new environment, and the command that enters a system with only it and its Python."""

    def __init__(self, folder, python_version, system):
        python = from_conda_forge(f"python-{python_version}", f"python={python_version}")
        self.python_home = python
        self.environment = Environment(folder / "venv", f"{python}/bin/python")
        self.prefix = ["bwrap", "--unshare-net", "--unshare-pid", "--die-with-parent", "--clearenv"]
        for path in system.iterdir():
            self.prefix += ["--ro-bind", path, f"/{path.name}"] * (path.name not in ("var", "root"))
        self.prefix += ["--setenv", "HOME", "/home", "--setenv", "USER", "user"]
        self.prefix += ["--dev", "/dev", "--proc", "/proc", "--tmpfs", "/tmp"]
        self.prefix += ["--tmpfs", "/home", "--ro-bind", python, python, "--bind", folder, folder]

    def install_from_the_index(self, *requirements):
        script = 'UV_COMPILE_BYTECODE=0 "$uv" pip install --quiet --python "$@"'
        in_scripts_shell(script, self.environment.python, *requirements)

    def install_pytorch(self):
        self.install_from_the_index("torch", "numpy")
        self.install_from_the_index("--no-deps", "mlxtend")

    def install_roundel(self, wheel):
        """With the sandbox's own pip, which checks the wheel's tag against that system."""
        self.install_from_the_index("cloudpickle", "packaging")
        copy = shutil.copy(wheel, self.environment.folder)
        run(*self.prefix, self.environment.python, "-m", "pip", "install", "--no-index", copy)

    def train(self, example="pytorch_mnist.py"):
        self.environment.train(example, prefix=self.prefix)
