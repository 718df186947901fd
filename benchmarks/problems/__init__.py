"""Generated problems and public instances that the benchmarks and the tests share."""
