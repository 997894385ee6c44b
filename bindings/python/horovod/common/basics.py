"""The object that programs written for Horovod access as `mpi_ops._basics`."""

from horovod.common.process_sets import list_process_sets

_get_process_set_ids_and_ranks = list_process_sets
