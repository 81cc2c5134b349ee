"""Translates between the model's parameters and the arrays of transformers' checkpoints.

Each pair of functions serves one kind of module. `write` takes JAX arrays, abstract ones too, and
so also says which arrays a checkpoint must have. `read` takes NumPy arrays of those shapes.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from huggingface_hub.utils import tqdm

Arrays = Mapping[str, Any]


class Part(NamedTuple):
    """Some of a module's parameters, whose arrays in a checkpoint have names that start alike.

    `read` may leave the reshaping to its caller.
    """

    prefix: str
    module: Any
    names: tuple[str, ...]
    read: Callable[[Arrays], Arrays]
    write: Callable[[Arrays], Arrays]

    @property
    def parameters(self) -> dict[str, nnx.Variable]:
        found = {name: reduce(_child, name.split("."), self.module) for name in self.names}
        if plain := [name for name in self.names if not isinstance(found[name], nnx.Variable)]:
            raise TypeError(f"{self.prefix}{plain[0]} must be an nnx.Param to be saved or loaded")
        return found

    @property
    def values(self) -> Arrays:
        return {name: x.get_value() for name, x in self.parameters.items()}

    def stored_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        shapes = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in self.values.items()}
        return jax.eval_shape(self.write, shapes)


def parts(model: Any) -> Iterator[Part]:
    yield _plain("model.embed_tokens.", model, "embedding")
    for index, layer in enumerate(model.layers):
        prefix, mixer, mlp = f"model.layers.{index}.", layer.mixer, layer.mlp
        first, second = _NORMS[layer.norms_outputs :][:2]
        yield _plain(f"{prefix}{first}_layernorm.", layer, "mixer_norm")
        yield Part(
            prefix + mixer.prefix, mixer, tuple(named_arrays(mixer)), mixer.read, mixer.write
        )
        yield _plain(f"{prefix}{second}_layernorm.", layer, "mlp_norm")
        if "up_kernel" in mlp.names:
            shared = "shared_experts." if "router_bias" in mlp.names else "shared_expert."
            own = f"{prefix}mlp.{shared * ('router_kernel' in mlp.names)}"
            yield Part(own, mlp, ("up_kernel", "down_kernel"), _read_mlp, _write_mlp)
        yield from (
            _transposed(f"{prefix}mlp.", mlp, name, stored)
            for name, stored in _MIXTURE.items()
            if name in mlp.names
        )
        if "router_bias" in mlp.names:
            yield _plain(f"{prefix}mlp.gate.", mlp, "router_bias", "e_score_correction_bias")
    yield _plain("model.norm.", model, "norm")
    if model.head is not None:
        yield _plain("lm_head.", model, "head")


def named_arrays(module: Any) -> Arrays:
    """All of a module's arrays, under names such as `layers.0.mixer.q_kernel`."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value"): x
        for path, x in jax.tree.leaves_with_path(module)
    }


def _child(module: Any, key: str) -> Any:
    if isinstance(module, Mapping):
        return module[key]
    return module[int(key)] if key.isdigit() else getattr(module, key)


def with_progress(title: str, parts: Iterable[Part]) -> Iterator[Part]:
    sized = [(part, sum(math.prod(x.shape) for x in part.values.values())) for part in parts]
    with tqdm(desc=title, total=sum(x for _, x in sized), unit=" weights", unit_scale=True) as bar:
        for part, size in sized:
            yield part
            bar.update(size)


_NORMS = "input", "post_attention", "post_feedforward"
_MIXTURE = {
    "router_kernel": "gate.weight",
    "experts_up_kernel": "experts.gate_up_proj",
    "experts_down_kernel": "experts.down_proj",
    "shared_gate_kernel": "shared_expert_gate.weight",
}
_EXPERTS = {"experts.gate_up_proj": ("gate", "up"), "experts.down_proj": ("down",)}


def by_expert(name: str, shape: tuple[int, ...]) -> tuple[list[str], tuple[int, ...]] | None:
    """If the array holds all experts, the names and the shape of its parts when stored apart."""
    for fused, kinds in _EXPERTS.items():
        if name.endswith(fused):
            stem, (count, rows, columns) = name.removesuffix(fused), shape
            names = [f"{stem}experts.{i}.{x}_proj.weight" for i in range(count) for x in kinds]
            return names, (rows // len(kinds), columns)
    return None


def _plain(prefix: str, module: Any, name: str, stored: str = "weight") -> Part:
    return Part(prefix, module, (name,), lambda x: {name: x[stored]}, lambda x: {stored: x[name]})


def _transposed(prefix: str, module: Any, name: str, stored: str) -> Part:
    def write(values: Arrays) -> Arrays:
        x = values[name]
        return {stored: (x.reshape(*x.shape[:2], -1) if x.ndim == 4 else x).mT}

    return Part(prefix, module, (name,), lambda arrays: {name: arrays[stored].mT}, write)


def _read_mlp(arrays: Arrays) -> Arrays:
    both = np.concatenate([arrays["gate_proj.weight"], arrays["up_proj.weight"]])
    return {"up_kernel": both.T, "down_kernel": arrays["down_proj.weight"].T}


def _write_mlp(values: Arrays) -> Arrays:
    gate, up = jnp.unstack(values["up_kernel"], axis=1)
    kernels = {"gate": gate, "up": up, "down": values["down_kernel"]}
    return {f"{name}_proj.weight": x.T for name, x in kernels.items()}
