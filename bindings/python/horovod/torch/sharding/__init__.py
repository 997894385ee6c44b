"""ShardedOptimizer: each rank keeps the state of one shard of every parameter, and updates it.

A *shard* is a rank's consecutive elements of one flattened tensor. A *piece* is all of one rank's
optimizer state: its shards, and the options. A checkpoint has one file for each piece.
"""
