"""The built-in networks, one in each module, and their activations."""
