"""Measurements, each a ratio within one run. docs/internals/benchmarks.md has the method and the figures."""
