"""The gradient reduction behind `DistributedOptimizer`.

`watcher` hooks into backward, `reducer` decides when to reduce and fills the buckets, and
`transfer` runs the allreduces. `record` has the state of each gradient, and `edits` detects changes
by the script. `memory` has backward compute them in shared memory. `local` replaces
`reducer` for Adasum and the 1-bit optimizers.
"""
