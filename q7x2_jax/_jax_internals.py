"""The private interfaces of JAX that this package uses."""

from jax._src.dispatch import apply_primitive

__all__ = ["apply_primitive"]
