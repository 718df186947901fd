"""Persistent Pallas kernels: one thread layout for each encoding, and none for a particular network."""
