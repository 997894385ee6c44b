"""Stands where Horovod had its tf.data service."""

raise ImportError(
    "Horovod's tf.data service is left out of Roundel; use tf.data.experimental.service directly"
)
