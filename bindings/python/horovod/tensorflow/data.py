"""Horovod's tf.data service, which Roundel leaves out. Importing this says so."""

raise ImportError(
    "Horovod's tf.data service is left out of Roundel; use tf.data.experimental.service directly"
)
