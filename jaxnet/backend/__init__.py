"""All code that depends on a platform or on an internal of JAX, XLA or Equinox."""
