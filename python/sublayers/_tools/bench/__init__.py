"""Benchmark cases and their measurement, for the command line and for benchmarks/."""
