"""Plain JAX that several ops share."""
