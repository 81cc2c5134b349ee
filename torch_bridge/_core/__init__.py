"""Turns a JAX function into a registered torch op."""
