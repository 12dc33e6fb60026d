"""Generated slides, for the demo, the tests and the benchmarks."""
