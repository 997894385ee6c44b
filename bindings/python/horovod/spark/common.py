"""The estimators' stores and backends, which Roundel leaves out."""

from horovod.spark.estimators import refuse

refuse(__name__)
