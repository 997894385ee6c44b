"""Marks for tests of features that an older PyTorch lacks."""

import pytest
import torch

_VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])


def since(*version):
    return pytest.mark.skipif(version > _VERSION, reason=f"needs PyTorch {version}")
