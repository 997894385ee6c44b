"""What scripts/gpu-check runs. docs/gpu-check.md describes it, and plan.py lists its parts."""
