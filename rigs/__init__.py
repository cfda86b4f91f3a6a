"""Real servers on tiny generated models, for the tests and the benchmarks."""
