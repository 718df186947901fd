"""Search strategies, which plan the restarts if `restarts` is not given."""
