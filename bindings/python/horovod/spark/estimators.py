"""Roundel leaves out Horovod's estimators for Spark ML. Importing one says so."""

from typing import NoReturn


def refuse(module: str) -> NoReturn:
    """Raise the error for `import module`."""
    raise ImportError(
        f"{module} belongs to Horovod's Spark estimators, which Roundel leaves out. "
        "Write the training as a function, and give it to horovod.spark.run",
        name=module,
    )
