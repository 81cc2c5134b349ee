"""Translates transformers' configurations and weights for the linear-attention layers."""

import math
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from q7x2_jax._blocks.linear_attention import Dims
from q7x2_jax._core.checks import check_choice, check_count, check_flag, check_number, dtype_of
from q7x2_jax._core.families import FAMILIES, channel_settings, family_name
from q7x2_jax._core.layer import ACTIVATIONS

_SIZES = {
    "hidden_size": "hidden_size",
    "num_k_heads": "linear_num_key_heads",
    "num_v_heads": "linear_num_value_heads",
    "head_k_dim": "linear_key_head_dim",
    "head_v_dim": "linear_value_head_dim",
    "conv_kernel_size": "linear_conv_kernel_dim",
}


class Format(NamedTuple):
    """The names that a layer's weights go by, and the options that its config stands for."""

    layout: str = "qwen3_5"
    eps: float = 1e-6
    gate_activation: str = "silu"
    allow_neg_eigval: bool = False
    lower_bound: float | None = None


def default_format(dims: Dims) -> Format:
    if not dims.has_channel_gates:
        return Format()
    if dims.R:
        return Format("kimi_linear", 1e-5, "sigmoid")
    return Format("bailing_hybrid", 1e-6, "sigmoid", lower_bound=-5.0)


def read_family(config: Any, families: Collection[str]) -> tuple[str, Mapping[str, Any]]:
    """The model's family, which must be one of `families`, and its text model's settings."""
    if not isinstance(config, Mapping):
        raise TypeError(
            f"config must be a dict, as in config.json or from to_dict(), got "
            f"{type(config).__name__}"
        )
    name = family_name(config.get("model_type"))
    check_choice("config's model_type", name or config.get("model_type"), tuple(families))
    text = config.get("text_config") or config
    if not isinstance(text, Mapping):
        raise TypeError(f"config's text_config must be a dict, got {type(text).__name__}")
    check_choice("config's hidden_act", text.get("hidden_act", "silu"), ("silu", "swish"))
    return name, text


def read_config(
    config: Mapping[str, Any], has_channel_gates: bool = False
) -> tuple[Format, dict[str, Any]]:
    """The model's format, and the layer's constructor arguments."""
    served = [name for name, x in FAMILIES.items() if x.has_channel_gates == has_channel_gates]
    name, text = read_family(config, served)
    family = FAMILIES[name]
    if has_channel_gates:
        return _read_channel_config(name, text)
    if missing := [key for key in _SIZES.values() if text.get(key) is None]:
        raise ValueError(f"config must give the layer's sizes, and lacks {', '.join(missing)}")
    for key in _SIZES.values():
        check_count(f"config's {key}", text[key])

    arguments = {name: text[key] for name, key in _SIZES.items()}
    arguments["eps"] = text.get("rms_norm_eps", 1e-6)
    check_number("config's rms_norm_eps", arguments["eps"])
    if family.eps is not None:
        arguments["eps"] = family.eps
    gate = text.get("output_gate_type") or "silu"
    check_choice("config's output_gate_type", gate, tuple(ACTIVATIONS))
    arguments["gate_activation"] = ACTIVATIONS[gate]
    arguments["allow_neg_eigval"] = False
    if (key := "linear_allow_neg_eigval") in family.defaults:
        arguments["allow_neg_eigval"] = text.get(key, family.defaults[key])
        check_flag(f"config's {key}", arguments["allow_neg_eigval"])
    return Format(family.layout, *(arguments[x] for x in Format._fields[1:-1])), arguments


def _read_channel_config(name: str, text: Mapping[str, Any]) -> tuple[Format, dict[str, Any]]:
    found = channel_settings(name, text) | {"hidden_size": ("hidden_size", text.get("hidden_size"))}
    for argument, (key, value) in found.items():
        if argument != "lower_bound":
            check_count(f"config's {key}", value)
        elif value is not None:
            check_number(f"config's {key}", value)
    eps = text.get("rms_norm_eps", FAMILIES[name].defaults.get("rms_norm_eps", 1e-6))
    check_number("config's rms_norm_eps", eps)
    own = Format(name, eps, "sigmoid", False, found["lower_bound"][1])
    arguments = {argument: value for argument, (_, value) in found.items()}
    arguments |= dict(zip(own._fields[1:], own[1:], strict=True))
    return own, arguments | {"low_rank": FAMILIES[name].has_low_rank_gates}


def read_weights(family: str, weights: Mapping[str, Any], dims: Dims) -> dict[str, Any]:
    """The layer's parameters by name. Those that come on the host are rearranged there."""
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must map names to arrays, got {type(weights).__name__}")
    unread = dict(weights)

    def pop(name: str) -> Any:
        if name not in unread:
            raise ValueError(
                f"weights lacks {name!r}. It must hold one {family} layer's arrays, named without "
                f"a prefix; got {_some(weights)}"
            )
        return _as_array(f"weights[{name!r}]", unread.pop(name))

    def take(name: str, *shape: int) -> Any:
        array = pop(name)
        if array.shape != shape:
            raise ValueError(
                f"weights[{name!r}] must have shape {list(shape)} for this config, got "
                f"{list(array.shape)}"
            )
        return array

    if dims.has_channel_gates:
        _rename_gate(unread, dims)
    # Some files hold the convolution in three parts. OLMo-Hybrid's `save_pretrained` cuts it into
    # thirds whatever the sizes of q, k and v.
    if (family == "olmo_hybrid" or dims.has_channel_gates) and "conv1d.weight" not in unread:
        unread["conv1d.weight"] = jnp.concatenate([pop(f"{x}_conv1d.weight") for x in "qkv"])
    keys, heads = dims.Hk * dims.K, dims.Hk * dims.G
    convs = _split(take("conv1d.weight", 2 * keys + heads * dims.V, 1, dims.W), keys, keys)
    norm, out = _norm_and_output(family)
    found = {}
    for name, parts in _projections(family, dims).items():
        inputs, groups = dims.shape(parts[0])[0], _row_groups(family, dims)
        sizes = [math.prod(dims.shape(part)[1:]) // groups for part in parts]
        matrix = take(name, groups * sum(sizes), inputs).reshape(groups, -1, inputs)
        for part, rows in zip(parts, _split(matrix, *sizes[:-1], axis=1), strict=True):
            found[part] = rows.reshape(-1, inputs).T
    gate = "forget_gate." * dims.has_channel_gates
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


def write_weights(family: str, parameters: Mapping[str, Array], dims: Dims) -> dict[str, Array]:
    """The `state_dict` of a layer. Axes in front, from layers stacked for a scan, stay in front."""
    write = partial(_write_one_layer, family, dims)
    stack = parameters["norm_scale"].shape[:-1]
    for name, x in parameters.items():
        if x.shape != (shape := stack + dims.shape(name)):
            raise ValueError(f"{name} must have shape {list(shape)}, got {list(x.shape)}")
    for _ in stack:
        write = jax.vmap(write)
    return write({name: _whole(x) for name, x in parameters.items()})


def _write_one_layer(family: str, dims: Dims, parameters: Mapping[str, Array]) -> dict[str, Array]:
    projections = {}
    for name, parts in _projections(family, dims).items():
        inputs, groups = dims.shape(parts[0])[0], _row_groups(family, dims)
        columns = [parameters[part].reshape(inputs, groups, -1) for part in parts]
        projections[name] = jnp.concatenate(columns, axis=2).reshape(inputs, -1).T
    norm, out = _norm_and_output(family)
    taps = [parameters[f"{x}_conv"].reshape(-1, 1, dims.W) for x in "qkv"]
    gate, rates = "forget_gate." * dims.has_channel_gates, parameters["a_log"].reshape(-1)
    return projections | {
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


def _norm_and_output(family: str) -> tuple[str, str]:
    return ("norm", "out_proj") if family.startswith("qwen") else ("o_norm", "o_proj")


def _projections(family: str, dims: Dims) -> dict[str, list[str]]:
    """For each of transformers' input projections, the kernels of ours whose rows it holds."""
    if dims.has_channel_gates:
        names = {f"{x}_proj": [x] for x in "qkvb"}
        for theirs, ours in (("g", "z"), ("forget_gate.f", "a")):
            low_rank = {f"{theirs}_a_proj": [f"{ours}_down"], f"{theirs}_b_proj": [ours]}
            names |= low_rank if dims.R else {f"{theirs}_proj": [ours]}
    elif family == "olmo_hybrid":
        names = {f"{x.replace('z', 'g')}_proj": [x] for x in "qkvzba"}
    else:
        joined = ("qkvz", "ba") if family == "qwen3_next" else ("qkv", "z", "b", "a")
        names = {f"in_proj_{letters}": list(letters) for letters in joined}
    return {f"{name}.weight": [f"{x}_kernel" for x in parts] for name, parts in names.items()}


def _row_groups(family: str, dims: Dims) -> int:
    """Qwen3-Next's rows go key head by key head: q, k, v, z of the first, then of the second."""
    return dims.Hk if family == "qwen3_next" else 1


def _rename_gate(weights: dict[str, Any], dims: Dims) -> None:
    """Files hold the decay's weights beside the others, and `A_log` has one axis or four."""
    for name in [x for x in weights if x.startswith(("f_", "A_log", "dt_bias"))]:
        weights[f"forget_gate.{name}"] = weights.pop(name)
    if tuple(getattr(weights.get(name := "forget_gate.A_log"), "shape", ())) == (1, 1, dims.Hk, 1):
        weights[name] = weights[name].reshape(-1)


def _split(array: Any, *sizes: int, axis: int = 0) -> list[Any]:
    """Pieces of the given sizes, and the rest."""
    xp: Any = np if isinstance(array, np.ndarray) else jnp
    return xp.split(array, np.cumsum(sizes).tolist(), axis)


def _as_array(name: str, array: Any) -> Any:
    if hasattr(array, "detach"):  # A torch tensor. NumPy cannot take its bfloat16.
        widen = array.is_floating_point() and array.element_size() == 2
        array = (array.float() if widen else array).numpy(force=True)
    dtype = dtype_of(name, array)
    if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize < 2:
        raise TypeError(f"{name} must hold floats of 16 bits or more, not quantised, got {dtype}")
    return array


def _some(names: Mapping[str, Any], most: int = 12) -> str:
    shown = ", ".join(map(repr, list(names)[:most])) or "none"
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
