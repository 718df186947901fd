"""Adaptive step-size control for the analyses of flows."""
