"""Collectives over links that are slow, where packets are long on their way."""

import json

from lab import Cluster
from lab.network import delayed_link, limit_rate


def test_every_collective_is_right_over_a_link_with_a_delay_and_a_rate():
    with Cluster(2, wired=False) as cluster, delayed_link(*cluster.hosts, seconds=0.002):
        first = cluster.hosts[0]
        limit_rate(first, "200mbit")
        launch = "horovodrun", "-np", 3, "-H", "h1:2,h2:1", "python", "-m", "horovod.benchmark"
        options = "--collectives", "all", "--min-bytes", "96K", "--max-bytes", "384K"
        first.check(*launch, *options, "--samples", 2, "--json", "results.json")
        record = json.loads(first.path("results.json").read_text())
    assert (record["hosts"], len(record["results"])) == (2, 10)
    # Nothing can be quicker than the link.
    assert min(min(each["seconds"]) for each in record["results"]) > 0.001
