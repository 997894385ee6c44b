"""Jobs with random faults at random moments. scripts/chaos runs them."""
