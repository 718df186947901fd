"""Float64 verification and refinement of the networks' results on convex programs."""
