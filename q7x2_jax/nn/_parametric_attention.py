"""The parametric attention layer."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from q7x2_jax._core.layer_checks import check_attention_layer
from q7x2_jax._ops.parametric_attention.op import parametric_attention


class ParametricAttention(nnx.Module):
    """Weights the rows of each sequence by their likeness to a learned `query`.

    Args:
        width: The size of the query, and so of the keys.
        key_transform: Makes the keys from x, row by row. A module is trained with the layer.
            Without it, the keys are x. It also sees any padding, which must then be finite.
        rngs: The source of the query's first value, U(−0.1, 0.1).

    Example:
        >>> import jax.numpy as jnp, q7x2_jax
        >>> from flax import nnx
        >>> rngs = nnx.Rngs(0)
        >>> keys = nnx.Linear(8, 8, rngs=rngs)
        >>> layer = q7x2_jax.nn.ParametricAttention(8, key_transform=keys, rngs=rngs)
        >>> layer(jnp.ones((5, 8)), jnp.array([2, 3])).shape
        (5, 8)
    """

    def __init__(
        self, width: int, *, key_transform: Callable[[Array], Array] | None = None, rngs: nnx.Rngs
    ) -> None:
        check_attention_layer(width, key_transform)
        self.width = int(width)
        self.key_transform = key_transform
        self.query = nnx.Param(jax.random.uniform(rngs.params(), (width,), jnp.float32, -0.1, 0.1))

    def __call__(self, x: Float[Array, "T D"], lengths: Int[Array, " N"]) -> Float[Array, "T D"]:
        """The weighted rows of the N sequences that lie end to end in x."""
        keys = None if self.key_transform is None else self.key_transform(x)
        return parametric_attention(x, self.query[...], lengths, keys=keys)
