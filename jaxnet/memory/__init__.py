"""Associative memory: learning rules, recall from cues, attractor analysis and storage capacity."""
