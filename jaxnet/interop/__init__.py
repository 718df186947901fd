"""Adapters for other libraries. Each requires its optional dependency."""
