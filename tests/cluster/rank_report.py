"""A program whose ranks say who and where they are, and what a sum over all of them gave."""

import json
import re
import sys
import textwrap
from typing import NamedTuple

# Without PyTorch, which takes seconds to import. horovod.torch exports these very functions.
_PRELUDE = """\
import array, json, os, socket, sys, time
from horovod import _native
from horovod.common.exceptions import HorovodInternalError
from horovod.common.layout import *
from horovod.common.life_cycle import init, shutdown
from horovod.common.reduce_ops import Sum

def sum_of_ranks(count=100_000):
    values = array.array("i", [rank() + 1]) * count
    address = values.buffer_info()[0]
    buffer = (values, address, address, (count,), _native.DTYPES["int32"])
    _native.allreduce((buffer,), None, "allreduce", None, 0, Sum, 1, 1)
    (total,) = set(values)
    return total

def answer(note=None):
    place = [rank(), size(), local_rank(), local_size(), socket.gethostname()]
    os.write(1, f"present {json.dumps([*place, sum_of_ranks(), note])}\\n".encode())
"""


class Answer(NamedTuple):
    rank: int
    size: int
    local_rank: int
    local_size: int
    host: str
    total: int
    note: object


def source(body="init(); answer()"):
    return _PRELUDE + textwrap.dedent(body)


def program(*body):
    return [sys.executable, "-c", source(*body)]


def answers(output):
    found = (Answer(*json.loads(text)) for text in re.findall(r"present (\[.*)", output))
    return sorted(found, key=lambda answer: (answer[:-1], str(answer.note)))


def one_job(*hosts, note=None):
    """What the ranks answer if they form one job, with a host for each."""
    size = len(hosts)
    total = size * (size + 1) // 2
    return [
        Answer(rank, size, hosts[:rank].count(host), hosts.count(host), host, total, note)
        for rank, host in enumerate(hosts)
    ]
