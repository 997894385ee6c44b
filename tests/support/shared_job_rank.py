"""A rank of a SharedJob: answers each function with None, or with the traceback of its failure."""

import gc
import importlib
import sys
import traceback
from multiprocessing.connection import Client

import horovod.common.exports as hvd


def failure_of(function):
    try:
        function()
    except BaseException:  # pytest's own failures are no Exceptions.
        return traceback.format_exc()
    return None


def main():
    gc.disable()
    importlib.import_module(sys.argv[2])
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)  # There are more ranks than cores.
    gc.freeze()  # Or each full collection, and the exit, would walk all of the framework.
    gc.enable()
    hvd.init()
    with Client(sys.argv[1]) as connection:
        connection.send(hvd.rank())
        sys.path[:] = connection.recv()  # The tests import their helpers.
        while True:
            try:
                function = connection.recv()
            except EOFError:
                return
            connection.send(failure_of(function))


if __name__ == "__main__":
    main()
