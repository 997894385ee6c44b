"""Runs a function as a job inside Spark's tasks. Spark places the ranks, and nothing uses SSH."""

from horovod.spark.runner import run, run_elastic

__all__ = ["run", "run_elastic"]
