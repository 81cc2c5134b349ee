"""The `"xla"` implementations: plain JAX that is fast on a CPU and runs anywhere."""
