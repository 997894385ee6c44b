"""Clusters that tests share, since they leave them as they found them."""

import pytest
from lab import Cluster
from lab.slurm import start_slurm

collect_ignore = ["systems"]  # scripts/test-systems names that folder.


@pytest.fixture(scope="session")
def two_hosts():
    with Cluster(2) as cluster:
        yield cluster.hosts


@pytest.fixture(scope="session")
def two_strangers():
    """Hosts that share no writable directory."""
    with Cluster(2, shared_home=False) as cluster:
        yield cluster.hosts


@pytest.fixture(scope="session")
def slurm_nodes():
    """There is no sshd."""
    with Cluster(2, sshd=False) as cluster:
        start_slurm(cluster.hosts)
        yield cluster.hosts
