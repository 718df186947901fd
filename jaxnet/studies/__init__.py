"""Restart studies over networks, parameter grids and problems."""
