"""Measures a cluster: `horovodrun -np 8 -H a:4,b:4 python -m horovod.benchmark`."""
