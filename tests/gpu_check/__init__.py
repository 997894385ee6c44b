"""What scripts/gpu-check runs: see docs/guides/gpu-check.md. plan.py lists the parts."""
