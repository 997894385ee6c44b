"""ShardedOptimizer: each rank keeps and updates its own stretch of every parameter."""
