"""What scripts/gpu-check runs on real GPUs. CI rehearses the ranks' parts on the double."""
