"""Runs horovodrun's job on processes that another system has placed, such as Ray or Spark.

Each such process is a `post`: it stands for a host, and runs that host's agent. The driver's
`registry` knows the posts, and horovodrun reaches them through `shell`, which it takes for `--rsh`.
"""
