"""A cluster on one machine: each host is a set of namespaces, with real daemons in it."""

from lab.cluster import Cluster
from lab.host import CHECKOUT, HOME, USER, Host

__all__ = ["CHECKOUT", "HOME", "USER", "Cluster", "Host"]
