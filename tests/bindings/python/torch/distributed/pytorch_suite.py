"""The tests of torch.distributed that PyTorch ships, as a program for unittest.

They ask for Gloo, and get our backend as they would under `--torch-backend hvd`.
"""

import multiprocessing
import unittest

import torch
import torch.distributed as dist
from torch.testing._internal.distributed import distributed_test

# These expect Gloo's own name or sentences.
ABOUT_GLOO = {
    "test_ddp_logging_data_cpu",
    "test_monitored_barrier_failure_order",
    "test_monitored_barrier_gloo",
    "test_monitored_barrier_gloo_rank_0_timeout",
    "test_monitored_barrier_gloo_subgroup",
    "test_monitored_barrier_wait_all_ranks",
}
# Without this, the tests look for profiler events named "gloo:...".
distributed_test.PROFILING_SUPPORTED_BACKENDS.clear()
distributed_test.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.clear()


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        # Forking spares each rank of each test the import of PyTorch.
        self._start_processes(multiprocessing.get_context("fork").Process)

    def run_test(self, *arguments):
        assert dist.group.WORLD._get_backend(torch.device("cpu")).name() == "hvd"
        super().run_test(*arguments)


if __name__ == "__main__":
    for name in unittest.defaultTestLoader.getTestCaseNames(Suite):
        test = getattr(Suite, name)
        if name in ABOUT_GLOO:
            setattr(Suite, name, None)
        elif getattr(test, "__unittest_skip_why__", "").startswith("Only MPI supports"):
            test.__unittest_skip__ = False
    unittest.main()
