"""The patch embedding layer."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from q7x2_jax._core.checks import check_flag
from q7x2_jax._core.layer_checks import Precision, check_patch_layer, check_precision
from q7x2_jax._ops.patch_embed.op import patch_embed


class PatchEmbed(nnx.Module):
    """Projects each patch of an image or a video, whose channels come first.

    `weight` is `[embed_dim, in_chans, *patch_size]`, as in a torch convolution, and starts as
    LeCun normal. `bias` is `[embed_dim]`, and starts as 0.

    Args:
        patch_size: The side of a square, `(ph, pw)`, or `(pt, ph, pw)` for video.
        in_chans: The input's channels.
        embed_dim: The result's.
        norm: Applied to the result. A module is trained with the layer.
        flatten: Whether the result is `[B, patches, E]`, and not `[B, *grid, E]`.
        precision: As for `q7x2_jax.patch_embed`.
        rngs: The source of the weight's first value.

    Example:
        >>> import jax.numpy as jnp, q7x2_jax
        >>> from flax import nnx
        >>> rngs = nnx.Rngs(0)
        >>> layer = q7x2_jax.nn.PatchEmbed(4, 3, 8, norm=nnx.LayerNorm(8, rngs=rngs), rngs=rngs)
        >>> layer(jnp.ones((2, 3, 8, 12))).shape
        (2, 6, 8)
    """

    def __init__(
        self,
        patch_size: int | tuple[int, ...],
        in_chans: int,
        embed_dim: int,
        *,
        norm: Callable[[Array], Array] | None = None,
        flatten: bool = True,
        precision: Precision = "tf32",
        rngs: nnx.Rngs,
    ) -> None:
        self.patch_size = check_patch_layer(
            patch_size, (2, 3), in_chans=in_chans, embed_dim=embed_dim
        )
        if isinstance(norm, type) or not (norm is None or callable(norm)):
            raise TypeError(f"norm must be a module or a function of the result, got {norm!r}")
        check_flag("flatten", flatten)
        check_precision(precision)
        self.norm, self.flatten, self.precision = norm, flatten, precision
        initialize = nnx.initializers.lecun_normal(in_axis=1, out_axis=0)
        depth = in_chans * math.prod(self.patch_size)
        matrix = initialize(rngs.params(), (embed_dim, depth), jnp.float32)
        self.weight = nnx.Param(matrix.reshape(embed_dim, in_chans, *self.patch_size))
        self.bias = nnx.Param(jnp.zeros(embed_dim, jnp.float32))

    def __call__(self, x: Float[Array, "B C *image"]) -> Float[Array, "B *patches E"]:
        """Embeds images `[B, C, H, W]` or videos `[B, C, T, H, W]`, as `patch_size` has it."""
        y = patch_embed(
            x, self.weight[...], self.bias[...], precision=self.precision, flatten=self.flatten
        )
        return y if self.norm is None else self.norm(y)
