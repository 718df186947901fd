"""Networks for convex programs."""
