"""Benchmarks that need a GPU, and compilation for a GPU on a machine that has none."""
