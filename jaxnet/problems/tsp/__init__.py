"""The traveling salesman problem: its inputs, metrics and encodings."""
