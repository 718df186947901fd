"""Ising models, QUBOs and Max-Cut."""
