"""Optimization problems: validated data with an exact objective, and their encodings on neurons."""
