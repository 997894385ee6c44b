"""Jobs in the test cluster that are there to be harmed: by tests, by chaos and by a benchmark."""
