"""Jobs in the test cluster into which tests, scripts/chaos and a benchmark inject faults."""
