"""Helpers that programs import from Horovod's launcher package."""
