"""Whole linear-attention layers at Qwen3.5's sizes, all contenders with the same weights."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import metadata
from pkgutil import resolve_name
from typing import Any

import torch

import q7x2_jax
import torch_bridge
from benchmarks.clock import DEVICE, ON_GPU
from benchmarks.contest import Contender, Contest
from benchmarks.ops import DTYPE, SHORTER, normal
from torch_bridge import fla


def layer() -> Contest:
    # These are slow to import, and no other case needs them.
    from flax import nnx
    from transformers import Qwen3_5TextConfig
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

    config = Qwen3_5TextConfig(
        hidden_size=2048,
        linear_num_key_heads=16,
        linear_num_value_heads=32,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
    )
    ours = torch_bridge.nn.GatedDeltaNet(
        2048, num_k_heads=16, num_v_heads=32, head_k_dim=128, head_v_dim=128
    ).to(DEVICE, DTYPE)
    theirs = Qwen3_5GatedDeltaNet(config, 0).to(DEVICE, DTYPE)
    theirs.load_state_dict(ours.state_dict())
    patched = torch_bridge.patch_transformers(copy.deepcopy(theirs))

    def in_flax(name: str, implementation: Any) -> Contender:
        module = q7x2_jax.nn.GatedDeltaNet.from_transformers(
            config.to_dict(),
            {key: x.cpu() for key, x in ours.state_dict().items()},
            param_dtype=str(DTYPE).removeprefix("torch."),
            implementation=implementation,
        )
        graph, state = nnx.split(module)
        return Contender(name, lambda state, x: nnx.merge(graph, state)(x), True, (state,))

    def in_torch(name: str, module: torch.nn.Module) -> Contender:
        return Contender(name, lambda x: module(x), parameters=tuple(module.parameters()))

    contenders = [
        in_flax("q7x2", None),
        in_torch("q7x2 torch", ours),
        in_torch("q7x2 patched", patched),
        in_torch("transformers", theirs),  # It uses FLA where that is installed.
    ]
    inputs = {"x": normal(1, 8192 // SHORTER, 2048)}
    return Contest(inputs, contenders, in_flax("q7x2 xla", "xla"), has_floor=False)


def flas_layer(name: str, key_heads: int) -> Contest:
    """One of FLA's own, with and without `install()`."""
    module = resolve_name(f"fla.layers:{name}")(
        2048, expand_v=1, head_dim=128, num_heads=key_heads, num_v_heads=32, layer_idx=0
    ).to(DEVICE, DTYPE)

    def contender(name: str, switch: Callable[[], None]) -> Contender:
        def run(x: torch.Tensor) -> torch.Tensor:
            switch()  # It holds for the backward pass too.
            return module(x)[0]

        return Contender(name, run, parameters=tuple(module.parameters()))

    @contextmanager
    def uninstalled_after() -> Iterator[None]:
        try:
            yield
        finally:
            fla.uninstall()

    inputs, theirs = {"x": normal(1, 8192 // SHORTER, 2048)}, contender("FLA", fla.uninstall)
    contenders = [contender("q7x2 in FLA", fla.install), theirs]
    return Contest(inputs, contenders, theirs, has_floor=False, setting=uninstalled_after)


CASES: dict[str, Callable[[], Contest]] = {"layer": layer}
if ON_GPU and "flash-linear-attention" in metadata.packages_distributions().get("fla", ()):
    CASES["FLA's GatedDeltaNet"] = partial(flas_layer, "GatedDeltaNet", 16)
    CASES["FLA's KimiDeltaAttention"] = partial(flas_layer, "KimiDeltaAttention", 32)
