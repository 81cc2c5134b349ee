"""Translates transformers' weights of a linear-attention layer into our parameters, and back."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from q7x2_jax._blocks.linear_attention import Dims
from q7x2_jax._core.checks import dtype_of
from q7x2_jax._core.configs.channel_weights import standardize
from q7x2_jax._core.configs.families import Layout

Weight = Array | np.ndarray


def read_weights(family: Layout, weights: Mapping[str, Any], dims: Dims) -> dict[str, Any]:
    """The layer's parameters by name. Those that come on the host are rearranged there."""
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must map names to arrays, got {type(weights).__name__}")
    unread = dict(weights)

    def pop(name: str) -> Weight:
        if name not in unread:
            raise ValueError(
                f"weights lacks {name!r}. It must hold one {family} layer's arrays, named without "
                f"a prefix; got {_some(weights)}"
            )
        return _as_array(f"weights[{name!r}]", unread.pop(name))

    def take(name: str, *shape: int) -> Weight:
        array = pop(name)
        if array.shape != shape:
            raise ValueError(
                f"weights[{name!r}] must have shape {list(shape)} for this config, got "
                f"{list(array.shape)}"
            )
        return array

    if dims.has_channel_gates:
        standardize(unread, "", dims.Hk, dims.K, _join_taps)
    # OLMo-Hybrid's `save_pretrained` cuts the convolution into thirds, whatever the sizes of q, k
    # and v.
    if family == "olmo_hybrid" and "conv1d.weight" not in unread:
        unread["conv1d.weight"] = jnp.concatenate([pop(f"{x}_conv1d.weight") for x in "qkv"])
    keys, heads = dims.Hk * dims.K, dims.Hk * dims.G
    convs = _split(take("conv1d.weight", 2 * keys + heads * dims.V, 1, dims.W), keys, keys)
    norm, out, gate = _prefixes(family, dims)
    found = {}
    for name, parts in projections(family, dims).items():
        inputs, groups = dims.shape(parts[0])[0], row_groups(family, dims)
        sizes = [math.prod(dims.shape(part)[1:]) // groups for part in parts]
        matrix = take(name, groups * sum(sizes), inputs).reshape(groups, -1, inputs)
        for part, rows in zip(parts, _split(matrix, *sizes[:-1], axis=1), strict=True):
            found[part] = rows.reshape(-1, inputs).T
    found |= {
        **{f"{x}_conv": taps for x, taps in zip("qkv", convs, strict=True)},
        "a_log": take(f"{gate}A_log", heads),
        "dt_bias": take(f"{gate}dt_bias", math.prod(dims.shape("dt_bias"))),
        "norm_scale": take(f"{norm}.weight", dims.V),
        "out_kernel": take(f"{out}.weight", dims.D, heads * dims.V).T,
    }
    if unread:
        raise ValueError(f"weights has arrays that a {family} layer does not use: {_some(unread)}")
    return {name: value.reshape(dims.shape(name)) for name, value in found.items()}


def write_weights(family: Layout, parameters: Mapping[str, Array], dims: Dims) -> dict[str, Array]:
    """The `state_dict` of a layer. Axes in front, from layers stacked for a scan, stay in front."""
    write = partial(_write_one_layer, family, dims)
    stack = parameters["norm_scale"].shape[:-1]
    for name, x in parameters.items():
        if x.shape != (shape := stack + dims.shape(name)):
            raise ValueError(f"{name} must have shape {list(shape)}, got {list(x.shape)}")
    for _ in stack:
        write = jax.vmap(write)
    return write({name: _whole(x) for name, x in parameters.items()})


def _write_one_layer(
    family: Layout, dims: Dims, parameters: Mapping[str, Array]
) -> dict[str, Array]:
    matrices = {}
    for name, parts in projections(family, dims).items():
        inputs, groups = dims.shape(parts[0])[0], row_groups(family, dims)
        columns = [parameters[part].reshape(inputs, groups, -1) for part in parts]
        matrices[name] = jnp.concatenate(columns, axis=2).reshape(inputs, -1).T
    norm, out, gate = _prefixes(family, dims)
    taps = [parameters[f"{x}_conv"].reshape(-1, 1, dims.W) for x in "qkv"]
    rates = parameters["a_log"].reshape(-1)
    return matrices | {
        "conv1d.weight": jnp.concatenate(taps),
        f"{gate}A_log": rates[None, None, :, None] if family == "kimi_linear" else rates,
        f"{gate}dt_bias": parameters["dt_bias"].reshape(-1),
        f"{norm}.weight": parameters["norm_scale"],
        f"{out}.weight": parameters["out_kernel"].reshape(-1, dims.D).T,
    }


def _whole(x: Array) -> Array:
    """Replicates x, since on explicit mesh axes sharded dimensions cannot be concatenated."""
    mesh = jax.typeof(x).sharding.mesh
    if not mesh.explicit_axes:
        return x
    if isinstance(x, jax.core.Tracer):
        return jax.sharding.reshard(x, jax.NamedSharding(mesh, jax.P()))
    return jax.device_put(x, x.sharding.update(spec=jax.P()))  # type: ignore[attr-defined]


def _prefixes(family: Layout, dims: Dims) -> tuple[str, str, str]:
    """Of the norm's weight, the output's, and the decay's parameters."""
    gate = "forget_gate." * dims.has_channel_gates
    return ("norm", "out_proj", gate) if family.startswith("qwen") else ("o_norm", "o_proj", gate)


def projections(family: Layout, dims: Dims) -> dict[str, list[str]]:
    """For each of transformers' input projections, the kernels of ours whose rows it holds."""
    if dims.has_channel_gates:
        names = {f"{x}_proj": [x] for x in "qkvb"}
        for theirs, ours in (("g", "z"), ("forget_gate.f", "a")):
            low_rank = {f"{theirs}_a_proj": [f"{ours}_down"], f"{theirs}_b_proj": [ours]}
            names |= low_rank if f"{ours}_down_kernel" in dims.axes else {f"{theirs}_proj": [ours]}
    elif family == "olmo_hybrid":
        names = {f"{x.replace('z', 'g')}_proj": [x] for x in "qkvzba"}
    else:
        joined = ("qkvz", "ba") if family == "qwen3_next" else ("qkv", "z", "b", "a")
        names = {f"in_proj_{letters}": list(letters) for letters in joined}
    return {f"{name}.weight": [f"{x}_kernel" for x in parts] for name, parts in names.items()}


def row_groups(family: Layout, dims: Dims) -> int:
    """Qwen3-Next's rows go key head by key head: q, k, v, z of the first, then of the second."""
    return dims.Hk if family == "qwen3_next" else 1


def _join_taps(parts: Sequence[object]) -> Array:
    return jnp.concatenate([_as_array("each of the convolution's weights", x) for x in parts])


def _split(array: Weight, *sizes: int, axis: int = 0) -> list[Weight]:
    """Pieces of the given sizes, and the rest."""
    xp: Any = np if isinstance(array, np.ndarray) else jnp
    return xp.split(array, np.cumsum(sizes).tolist(), axis)


def _as_array(name: str, array: Any) -> Weight:
    if hasattr(array, "detach"):  # A torch tensor. NumPy cannot take its bfloat16.
        widen = array.is_floating_point() and array.element_size() == 2
        array = (array.float() if widen else array).numpy(force=True)
    dtype = dtype_of(name, array)
    if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize < 2:
        raise TypeError(f"{name} must hold floats of 16 bits or more, not quantised, got {dtype}")
    return array


def _some(names: Mapping[str, object], most: int = 12) -> str:
    shown = ", ".join(map(repr, list(names)[:most])) or "none"
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
