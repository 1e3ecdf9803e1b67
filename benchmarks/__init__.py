"""Measurements, each a ratio within one run. docs/benchmarks.md has the method and the figures."""
