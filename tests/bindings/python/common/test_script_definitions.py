"""Classes and functions of the script arrive as the receiver's own."""

from own_job import run_on_two_ranks

PROGRAM = """
import dataclasses, enum, threading
from horovod.common.elastic import ObjectState

class Color(enum.Enum):
    RED = 1

@dataclasses.dataclass
class Outer:
    color: Color

    class Inner:
        def count(self):
            with lock:
                return counter

def read_counter():
    return counter

def make_local():
    class Local(Outer):
        def count(self):
            return counter
    return Local

init()
lock, counter = threading.Lock(), rank()
if rank() == 0:
    def only_on_the_root():
        return "travelled"

sent = Outer(Color.RED), Outer.Inner, read_counter
assert broadcast_object(sent) == sent
assert allgather_object(sent) == [sent, sent]
state = ObjectState(broadcast_object, rank, sent=sent)
state.sync()
state.restore()
assert state.sent == sent

assert broadcast_object(globals().get("only_on_the_root"))() == "travelled"
assert broadcast_object(lambda: counter)() == 0
local = make_local()(Color.RED)
received = allgather_object(local)[1 - rank()]
assert isinstance(received, Outer) and received.count() == 1 - rank()
counter = 7
assert local.count() == Outer.Inner().count() == 7
"""


def test_they_keep_their_identity_and_others_travel_by_value():
    result = run_on_two_ranks(PROGRAM)
    assert result.returncode == 0, result.stderr.decode()
