"""Gradient-based optimization of a network's parameters on a set of problems."""
