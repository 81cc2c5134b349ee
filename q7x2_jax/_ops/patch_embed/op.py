"""Patch embedding, and rounding to TF32."""

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels import patch_embed as triton
from q7x2_jax._core.checks import (
    Sizes,
    Spec,
    as_arrays,
    check_choice,
    check_count,
    check_flag,
    dtype_of,
)
from q7x2_jax._core.dispatch import Implementation, Passes, check_implementation
from q7x2_jax._core.primitive import Op
from q7x2_jax._ops.patch_embed import xla

Precision = Literal["tf32", "tf32x3", "float32"]

_AXES = {4: ("B C H W", "E C ph pw"), 5: ("B C T H W", "E C pt ph pw")}
_USUAL_DEVICES = 8
_LARGEST_INDEX = 2**31 - 2**10  # With room for a tile that overhangs.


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
        x: `[B, C, H, W]` or `[B, C, T, H, W]`. Pixels past the last whole patch are dropped.
        weight: `[E, C, ph, pw]` or `[E, C, pt, ph, pw]`.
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
    x, weight, bias = as_arrays(x, weight, bias)
    spec = describe(
        x, weight, bias, precision=precision, flatten=flatten, implementation=implementation
    )
    if 0 in spec.shape[1:-1]:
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
    return y.reshape(len(x), *y.shape[2:]).reshape(spec.shape)


def round_tf32(
    x: Float[Array, "*shape"], *, ties: Literal["even", "away"] = "even"
) -> Float[Array, "*shape"]:
    """Rounds to the nearest value with 10 mantissa bits, in x's dtype.

    NaN and infinity stay as they are, subnormals are rounded, and the largest values overflow to
    infinity. No 16-bit value changes. Gradients pass straight through.

    Example:
        >>> import jax.numpy as jnp, q7x2_jax
        >>> tie = jnp.array([2049.0])
        >>> q7x2_jax.round_tf32(tie).item(), q7x2_jax.round_tf32(tie, ties="away").item()
        (2048.0, 2050.0)
    """
    (x,) = as_arrays(x)
    describe_rounding(x, ties=ties)
    return xla.round_tf32(jnp.asarray(x), ties) if x.dtype == jnp.float32 else jnp.asarray(x)


def describe(
    x: Any, weight: Any, bias: Any, *, precision: Any, flatten: Any, implementation: Any
) -> Spec:
    """Checks the arguments of `patch_embed`, and gives its result's shape."""
    dtype_of("x", x)
    if len(x.shape) not in _AXES:
        raise ValueError(f"x must have shape [B, C, H, W] or [B, C, T, H, W], got {list(x.shape)}")
    sizes, (image_axes, weight_axes) = Sizes(), _AXES[len(x.shape)]
    sizes.floats("x", x, image_axes)
    sizes.floats("weight", weight, weight_axes)
    if any(part == 0 for part in weight.shape[2:]):
        raise ValueError(f"weight's patch must not be empty, got {list(weight.shape[2:])}")
    if bias is not None:
        sizes.floats("bias", bias, "E")
    check_precision(precision)
    check_flag("flatten", flatten)
    check_implementation(implementation)
    grid = _grid(x, weight)
    return Spec((sizes["B"], *([math.prod(grid)] if flatten else grid), sizes["E"]), x.dtype)


def describe_rounding(x: Any, *, ties: Any) -> Spec:
    """Checks the arguments of `round_tf32`, and gives its result's shape."""
    Sizes().floats("x", Spec((), dtype_of("x", x)), "")
    check_choice("ties", ties, ("even", "away"))
    return Spec(x.shape, x.dtype)


def check_precision(precision: Any) -> None:
    check_choice("precision", precision, ("tf32", "tf32x3", "float32"))


def check_layer(patch_size: Any, ranks: tuple[int, ...], **sizes: Any) -> tuple[int, ...]:
    """Checks the sizes that the Flax and the torch layer share, and gives the patch's."""
    patch = tuple(patch_size) if isinstance(patch_size, tuple | list) else (patch_size,) * 2
    if len(patch) not in ranks:
        counts = " or ".join(map(str, ranks))
        raise ValueError(f"patch_size must be one int or {counts} of them, got {patch_size!r}")
    for name, size in (*(("patch_size", part) for part in patch), *sizes.items()):
        check_count(name, size)
    return tuple(map(int, patch))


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
    "patch_embed",
    inputs=("b images channels frames height width", "embed channels pt ph pw", "embed"),
    outputs=("b images patches embed",),
    differentiable=3,
    specs=_specs,
    implementations={
        "xla": Passes(xla.forward),
        "triton": Passes(triton.forward, triton.backward, _obstacle),
    },
)
