"""The CPU benchmarks, with one module for each area of the library."""
