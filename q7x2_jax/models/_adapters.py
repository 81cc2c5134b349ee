"""LoRA adapters: which projections can have one, and how a module comes to use it.

An adapter belongs to one of transformers' projections, and has PEFT's two matrices. Our kernels cut
and join those projections differently, so each module's `spread` says where their outputs go.
"""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from q7x2_jax._blocks.adapted import Adapted
from q7x2_jax._core.checks import check_count, check_number
from q7x2_jax.models._checkpoint import some
from q7x2_jax.models._names import parts
from q7x2_jax.models._placement import on_automatic_axes

Module = TypeVar("Module", bound=nnx.Module)

ROUTER, EXPERTS, ALL_LINEAR = "gate", "experts", "all-linear"
_MOST_ROUNDING = 0.25  # Of an update, in RMS, when it is merged.


class Adapter(nnx.Module):
    """Adds `alpha / rank * lora_a @ lora_b` to the projection `name` of a layer's `owner`."""

    def __init__(self, owner: str, name: str, a: Array, b: Array, alpha: float) -> None:
        self.owner, self.name, self.alpha = owner, name, alpha
        self.lora_a, self.lora_b = nnx.LoRAParam(a), nnx.LoRAParam(b)

    @property
    def rank(self) -> int:
        return self.lora_a.shape[-1]


class Projection(NamedTuple):
    """A place for an adapter.

    Attributes:
        path: Its name in transformers, such as `model.layers.0.mlp.shared_expert.up_proj`.
        layer: The `DecoderLayer` that holds the adapter.
        owner: The layer's module that holds the weights: `"mixer"` or `"mlp"`.
        name: What the owner calls it, such as `up_proj` or `experts.down_proj`.
        shape: Of the stored weights: `[outputs, inputs]`, after the experts if they are routed.
    """

    path: str
    layer: Any
    owner: str
    name: str
    shape: tuple[int, ...]

    @property
    def adapter(self) -> Adapter | None:
        return self.layer.adapters.get(self._key)

    @property
    def is_linear(self) -> bool:
        """Whether transformers has a `Linear` for it. PEFT treats the others as bare parameters."""
        return len(self.shape) == 2 and self.name != ROUTER

    @property
    def _key(self) -> str:
        return self.name.replace(".", "_")

    def is_named_by(self, target: str) -> bool:
        if target == ALL_LINEAR:
            return self.is_linear
        module = self.path.rpartition(".")[0] if len(self.shape) == 3 else self.path
        names = [module, self.path] if f"{EXPERTS}." in target else [module]
        return any(f".{name}".endswith(f".{target}") for name in names)

    def attach(self, a: Array, b: Array, alpha: float) -> None:
        adapter = Adapter(self.owner, self.name, a, b, alpha)
        self.layer.adapters = nnx.data({**self.layer.adapters, self._key: adapter})


def projections(model: Any) -> Iterator[Projection]:
    owners = {id(getattr(x, name)): (x, name) for x in model.layers for name in ("mixer", "mlp")}
    for part in parts(model):
        if hasattr(part.module, "spread"):
            for key, x in part.stored_shapes().items():
                name = key.removesuffix(".weight")
                if "proj" in name or name.endswith("gate"):
                    yield Projection(part.prefix + name, *owners[id(part.module)], name, x.shape)


def has_adapters(model: Any) -> bool:
    return any(layer.adapters for layer in model.layers)


def check_no_adapters(model: Any) -> None:
    if has_adapters(model):
        raise ValueError("the model has adapters already. Call merge_lora first, or load it anew")


def add(model: Any, rank: int, alpha: float | None, targets: Any, rngs: nnx.Rngs) -> None:
    check_no_adapters(model)
    check_count("rank", rank)
    check_number("alpha", alpha := rank if alpha is None else alpha)
    if alpha <= 0:
        raise ValueError(f"alpha must be above 0, got {alpha}")
    for place in _chosen(list(projections(model)), targets):
        *experts, outputs, inputs = place.shape
        bound = inputs**-0.5  # As PEFT draws it.
        a = jax.random.uniform(rngs.params(), (*experts, inputs, rank), jnp.float32, -bound, bound)
        place.attach(a, jnp.zeros((*experts, rank, outputs), jnp.float32), float(alpha))


def _chosen(places: list[Projection], targets: Any) -> list[Projection]:
    names = [ALL_LINEAR] if targets is None else [targets] if isinstance(targets, str) else targets
    is_list = isinstance(names, list | tuple | set) and all(isinstance(x, str) for x in names)
    if not (is_list and names):
        raise TypeError(f"targets must be a list of modules' names, got {targets!r}")
    if unknown := [name for name in names if not any(x.is_named_by(name) for x in places)]:
        known = sorted({x.name.partition(".")[0] for x in places})
        raise ValueError(
            f"targets has {some(unknown)}, which can have no adapter. The model has "
            f"{', '.join(known)}"
        )
    return [x for x in places if any(map(x.is_named_by, names))]


def with_adapters(module: Module, owner: str, adapters: Mapping[str, Adapter]) -> Module:
    """A copy that shares the module's arrays, and whose kernels are `Adapted`."""
    if not (kernels := _adapted_kernels(module, owner, adapters)):
        return module
    module = jax.tree.map(lambda x: x, module)
    for name, kernel in kernels.items():
        setattr(module, name, nnx.Param(kernel))
    return module


def _adapted_kernels(
    module: Any, owner: str, adapters: Mapping[str, Adapter]
) -> dict[str, Adapted]:
    """The adapters that reach one kernel act as one, of the sum of their ranks."""
    factors: dict[str, list[tuple[Array, Array]]] = {}
    for x in adapters.values():
        if x.owner == owner:
            for name, b in module.spread(x.name, x.alpha / x.rank * x.lora_b[...]).items():
                factors.setdefault(name, []).append((x.lora_a[...], b))
    kernels = {}
    for name, pairs in factors.items():
        a, b = zip(*pairs, strict=True)
        kernel = getattr(module, name).get_value()
        kernels[name] = Adapted(kernel, jnp.concatenate(a, -1), jnp.concatenate(b, a[0].ndim - 2))
    return kernels


def merge(model: Any) -> None:
    """Goes a kernel at a time, once to see that the updates survive, and once to write them."""
    if not has_adapters(model):
        raise ValueError("the model has no adapters to merge")
    lost, whole = map(math.fsum, zip(*(_rounding(x) for _, x in _updates(model)), strict=True))
    if not lost <= _MOST_ROUNDING**2 * whole:
        raise ValueError(
            f"rounding to the parameters' dtype would change the adapters' update by "
            f'{math.sqrt(lost / whole):.0%}. Load the model with param_dtype="float32" to merge it'
            if math.isfinite(lost + whole)
            else "the adapters or the weights are not finite, and so cannot be merged"
        )
    for parameter, kernel in _updates(model):
        spec = nnx.get_partition_spec(parameter).get_value()
        merged = _merged(kernel, spec)
        parameter.set_value(jax.device_put(merged, getattr(kernel.kernel, "sharding", None)))
    for layer in model.layers:
        if layer.adapters:
            del layer.adapters


def _updates(model: Any) -> Iterator[tuple[nnx.Param, Adapted]]:
    for layer in model.layers:
        for owner in ("mixer", "mlp"):
            module = getattr(layer, owner)
            for name, kernel in _adapted_kernels(module, owner, layer.adapters).items():
                yield getattr(module, name), kernel


def _merge_one(x: Adapted) -> tuple[Array, Array]:
    """The merged kernel, and the update in float32."""
    b = x.b.reshape(*x.b.shape[: x.a.ndim - 1], -1)
    update = jnp.matmul(x.a, b, precision="highest").reshape(x.shape)
    # XLA may skip a cast's rounding, but not this one.
    bits = jnp.finfo(x.kernel.dtype)
    merged = jax.lax.reduce_precision(x.kernel + update, bits.nexp, bits.nmant)
    return merged.astype(x.kernel.dtype), update


@jax.jit
def _rounding(kernel: Adapted) -> tuple[Array, Array]:
    """The sums of the squares of the rounding errors, and of the update."""

    def measure(x: Adapted) -> tuple[Array, Array]:
        merged, update = _merge_one(x)
        error = merged.astype(jnp.float32) - x.kernel - update
        return jnp.sum(error**2), jnp.sum(update**2)

    return on_automatic_axes(measure, jax.P())(kernel)


@partial(jax.jit, static_argnums=1)
def _merged(kernel: Adapted, spec: jax.P) -> Array:
    return on_automatic_axes(lambda x: _merge_one(x)[0], spec)(kernel)
