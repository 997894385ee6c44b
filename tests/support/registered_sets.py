"""Process sets that last for one test, in a job that goes on."""

import contextlib

import horovod.torch as hvd


@contextlib.contextmanager
def registered(*rank_lists):
    # After a failure the job is ended, and to wait for the other ranks would only hide the cause.
    process_sets = [hvd.add_process_set(ranks) for ranks in rank_lists]
    yield process_sets
    for each in process_sets:
        assert hvd.remove_process_set(each)
