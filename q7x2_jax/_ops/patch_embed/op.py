"""Patch embedding, and rounding to TF32."""

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels import patch_embed as triton
from q7x2_jax._core.checks import Sizes, Spec
from q7x2_jax._core.cost.work import Use, Work, product_unit, size
from q7x2_jax._core.declaration import Role, declare
from q7x2_jax._core.dispatch import Implementation, Passes
from q7x2_jax._core.layer_checks import Precision
from q7x2_jax._core.primitive import Op
from q7x2_jax._ops.patch_embed import xla

_USUAL_DEVICES = 8
_LARGEST_INDEX = 2**31 - 2**10  # With room for a tile that overhangs.


def _check_ranks(sizes: Sizes, call: Any) -> None:
    if len(shape := call.x.shape) not in (4, 5):
        raise ValueError(f"x must have shape [B, C, H, W] or [B, C, T, H, W], got {list(shape)}")
    sizes.floats("weight", call.weight, "E C ph pw" if len(shape) == 4 else "E C pt ph pw")


def _results(sizes: Sizes, call: Any) -> Spec:
    x, patch = call.x, list(call.weight.shape[2:])
    if 0 in patch:
        raise ValueError(f"weight's patch must not be empty, got {patch}")
    grid = _grid(x, call.weight)
    return Spec((sizes["B"], *([math.prod(grid)] if call.flatten else grid), sizes["E"]), x.dtype)


def _cost(use: Use) -> Work:
    embedded, *_ = use.cotangents or use.results
    flops = 2 * size(embedded) * math.prod(use.arrays["weight"].shape[1:])
    if (unit := product_unit(use.arrays["x"].dtype, tf32=False)) == "float32":
        unit = use.options["precision"]
    work = use.work("patch_embed", flops, unit=unit)
    return work._replace(flops=2 * flops) if use.backward else work


@declare(_results, {Role.ACTIVATION: "x"}, after={"x": _check_ranks}, cost=_cost, token_axes=1)
def patch_embed(
    x: Float[Array, "B C *image"],
    weight: Float[Array, "E C *patch"],
    bias: Float[Array, " E"] | None = None,
    *,
    precision: Precision = "tf32",
    flatten: bool = True,
    implementation: Implementation | None = None,
) -> Float[Array, "B *patches E"]:
    """Projects each patch of an image or a video: a convolution whose stride is its kernel.

    Args:
        x: `[B, C, H, W]` or `[B, C, T, H, W]`. Pixels past the last whole patch are dropped, and
            their gradient is 0.
        weight: `[E, C, ph, pw]` or `[E, C, pt, ph, pw]`, as in a torch convolution.
        bias: Added in float32, and never rounded.
        precision: For a float32 x. `"tf32"` rounds both operands as `round_tf32` does, and
            gradients pass straight through that. `"tf32x3"` comes close to `"float32"` with three
            TF32 products. A 16-bit x always gets `"tf32"`, which changes no 16-bit value.
        flatten: Whether the result is `[B, patches, E]`, and not `[B, *grid, E]`.
        implementation: `"triton"`, `"xla"`, or None for the fastest that fits.

    Example:
        >>> import jax.numpy as jnp, q7x2_jax
        >>> q7x2_jax.patch_embed(jnp.ones((2, 3, 32, 50)), jnp.ones((8, 3, 16, 16))).shape
        (2, 6, 8)
    """
    grid = _grid(x, weight)
    if 0 in grid:
        x = x[..., :0]  # No patch is whole, so there is nothing to launch a kernel on.
    if x.ndim == 4:
        x, weight = jnp.expand_dims(x, 2), jnp.expand_dims(weight, 2)
    groups = _groups(x)
    (y,) = embedding(
        x.reshape(groups, len(x) // groups, *x.shape[1:]),
        weight,
        bias,
        implementation=implementation,
        precision=precision if x.dtype == jnp.float32 else "tf32",
    )
    # Explicit sharding follows a reshape that merges axes or one that splits them, not both.
    return y.reshape(len(x), *y.shape[2:]).reshape(
        len(x), *([math.prod(grid)] if flatten else grid), len(weight)
    )


@declare(
    lambda _, call: Spec(call.x.shape, call.x.dtype),
    {Role.TOKENS: "x"},
    cost=lambda use: use.work("round_tf32", size(use.arrays["x"])),
    token_axes=None,
    has_kernels=False,
)
def round_tf32(
    x: Float[Array, "*shape"], *, ties: Literal["even", "away"] = "even"
) -> Float[Array, "*shape"]:
    """Rounds to the nearest value with 10 mantissa bits, in x's dtype.

    NaN and infinity stay as they are, subnormals are rounded, and the largest values overflow to
    infinity. No 16-bit value changes. Gradients pass straight through.

    Args:
        x: The values.
        ties: `"even"`, or `"away"` from 0.

    Example:
        >>> import jax.numpy as jnp, q7x2_jax
        >>> tie = jnp.array([2049.0])
        >>> q7x2_jax.round_tf32(tie).item(), q7x2_jax.round_tf32(tie, ties="away").item()
        (2048.0, 2050.0)
    """
    return xla.round_tf32(jnp.asarray(x), ties) if x.dtype == jnp.float32 else jnp.asarray(x)


def _groups(x: Any) -> int:
    """How many rows the primitive's batch axis gets, each with a run of x's images.

    A row costs the backward pass one gradient of the weight, which can be a thousand times an
    image's size. So rows are few, but enough for a batch that is sharded to stay so.
    """
    meshes = jax.typeof(x).sharding.mesh, jax.sharding.get_abstract_mesh()
    sizes = (
        math.prod(mesh.shape[a] for a in mesh.auto_axes + mesh.explicit_axes) for mesh in meshes
    )
    return math.gcd(len(x), math.lcm(_USUAL_DEVICES, *sizes))


def _grid(x: Any, weight: Any) -> list[Any]:
    patch = weight.shape[2:]
    return [size // part for size, part in zip(x.shape[-len(patch) :], patch, strict=True)]


def _specs(x: Any, weight: Any, *_: Any, **__: Any) -> list[Spec]:
    return [Spec((*x.shape[:2], math.prod(_grid(x, weight)), weight.shape[0]), x.dtype)]


def _obstacle(x: Any, weight: Any, *_: Any, **__: Any) -> str | None:
    patches = triton.Patches.of(x.shape[2:], weight.shape[1:])
    counts = {
        "patches": math.prod((*x.shape[:2], *_grid(x, weight))),
        "lines of pixels": math.prod((*x.shape[:2], *patches.image[:-1])),
        "pixels in a line": patches.image[-1],
    }
    for name, count in counts.items():
        if count > _LARGEST_INDEX:
            return f"the kernels take up to {_LARGEST_INDEX} {name}, got {count}"
    return None


embedding = Op(
    patch_embed,
    "x weight bias",
    axes={"x": "b images c frames height width", "weight": "e c pt ph pw"},
    outputs=("b images patches e",),
    specs=_specs,
    implementations={
        "xla": Passes(xla.forward),
        "triton": Passes(triton.forward, triton.backward, _obstacle),
    },
)
