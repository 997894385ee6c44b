"""How DistributedOptimizer gets from each rank's gradients to those of all ranks."""
