"""The private interfaces of JAX that this package uses."""

from jax._src.dispatch import apply_primitive
from jax._src.xla_bridge import backends_are_initialized

__all__ = ["apply_primitive", "backends_are_initialized"]
