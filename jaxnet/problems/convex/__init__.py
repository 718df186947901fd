"""Convex programs over complex variables."""
