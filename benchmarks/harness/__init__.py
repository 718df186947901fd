"""Configuration, timing, process isolation and reporting for all benchmarks."""
