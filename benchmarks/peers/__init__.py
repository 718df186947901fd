"""Third-party solvers and standalone baselines ("peers") that the benchmarks compare jaxnet with."""
