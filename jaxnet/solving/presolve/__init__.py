"""Reductions of a problem to a smaller one, which are stages in `solving/dispatch.py`."""
