"""Marks for tests that need a certain PyTorch or a certain job."""

import pytest
import torch

_VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])


def since(*version):
    return pytest.mark.skipif(version > _VERSION, reason=f"needs PyTorch {version}")


on_two_ranks = pytest.mark.parametrize(
    "on_every_rank", [2], indirect=True, ids=["2ranks"], scope="session"
)
