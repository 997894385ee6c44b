"""Python runs this as it starts. It installs the simulated kernels once PyTorch is imported."""

import sys
from importlib.machinery import PathFinder, SourceFileLoader


class TorchLoader(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        from simulated_cuda import operators

        operators.install()


class TorchFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path, target) if name == "torch" else None
        if spec is not None:
            spec.loader = TorchLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, TorchFinder)
