"""The ops' cases. On a CPU they are float32 and short."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import q7x2_jax
import torch_bridge
from benchmarks.clock import DEVICE, ON_GPU
from benchmarks.contest import Contender, Contest

DTYPE = torch.bfloat16 if ON_GPU else torch.float32
SHORTER = 1 if ON_GPU else 16


def normal(*shape: int, dtype: torch.dtype = DTYPE) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def peer(name: str, path: str, call: Callable[..., Any], *, on_gpu: bool = True) -> list[Contender]:
    """A contender that is `call(theirs, **inputs)`, if `theirs` is installed and runs here."""
    if on_gpu != ON_GPU:
        return []
    module, attribute = path.split(":")
    try:
        return [Contender(name, partial(call, getattr(importlib.import_module(module), attribute)))]
    except ImportError:
        return []


def _contest(
    op: str,
    inputs: dict[str, Tensor],
    peers: list[Contender],
    *,
    backward: bool = True,
    **options: Any,
) -> Contest:
    in_jax, in_torch = (
        partial(getattr(package, op), **options) for package in (q7x2_jax, torch_bridge)
    )
    xla = Contender("q7x2 xla", partial(in_jax, implementation="xla"), in_jax=True)
    ours = [Contender("q7x2", in_jax, in_jax=True), Contender("q7x2 torch", in_torch)]
    return Contest(inputs, [*ours, *[xla] * ON_GPU, *peers], xla, backward)


def rule_inputs(
    batch: int, length: int, heads: tuple[int, int], dtype: torch.dtype = DTYPE
) -> dict[str, Tensor]:
    q, k = (
        functional.normalize(normal(batch, length, heads[0], 128, dtype=dtype), dim=-1)
        for _ in "qk"
    )
    g, beta = (normal(batch, length, heads[1], dtype=torch.float32) for _ in range(2))
    v = normal(batch, length, heads[1], 128, dtype=dtype)
    return {"q": q, "k": k, "v": v, "g": functional.logsigmoid(g) / 16, "beta": beta.sigmoid()}


def _transformers_rule(theirs: Any, q: Tensor, k: Tensor, v: Tensor, **gates: Tensor) -> Any:
    return theirs(*(x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k)), v, **gates)


def _by_keyword(theirs: Any, **inputs: Any) -> Any:
    return theirs(**inputs)[0]


def rule(
    batch: int,
    length: int,
    heads: tuple[int, int] = (16, 32),
    *,
    decay: bool = True,
    offsets: Any = None,
    dtype: torch.dtype = DTYPE,
) -> Contest:
    inputs = rule_inputs(batch, length // SHORTER, heads, dtype if ON_GPU else DTYPE)
    inputs["g"] *= decay
    peers = peer("FLA", "fla.ops.gated_delta_rule:chunk_gated_delta_rule", _by_keyword)
    if dtype != torch.float32:
        peers += peer("FlashQLA", "flash_qla:chunk_gated_delta_rule", _by_keyword)
    if offsets is None:
        path = "transformers.models.qwen3_5.modeling_qwen3_5:torch_chunk_gated_delta_rule"
        peers += peer("transformers", path, _transformers_rule, on_gpu=False)
    else:
        inputs["cu_seqlens"] = torch.tensor(offsets // SHORTER, dtype=torch.int32, device=DEVICE)
    if ON_GPU and torch.cuda.get_device_capability() == (9, 0):  # Elsewhere it is the default.
        triton = partial(q7x2_jax.chunk_gated_delta_rule, implementation="triton")
        peers.insert(0, Contender("q7x2 triton", triton, in_jax=True))
    return _contest("chunk_gated_delta_rule", inputs, peers)


def decode(batch: int) -> Contest:
    inputs = rule_inputs(batch, 1, (16, 32))
    inputs["initial_state"] = normal(batch, 32, 128, 128, dtype=torch.float32)
    path = "fla.ops.gated_delta_rule:fused_recurrent_gated_delta_rule"
    peers = peer("FLA", path, lambda theirs, **x: theirs(**x, output_final_state=True))
    return _contest(
        "recurrent_gated_delta_rule", inputs, peers, backward=False, output_final_state=True
    )


def conv() -> Contest:
    inputs = {"x": normal(1, 32768 // SHORTER, 8192), "weight": normal(8192, 4)}
    path = "fla.modules.causal_conv1d:causal_conv1d"
    return _contest(
        "causal_conv1d", inputs, peer("FLA", path, partial(_by_keyword, activation="silu"))
    )


def norm() -> Contest:
    x, z = (normal(32768 // SHORTER, 32, 128) for _ in "xz")
    path = "fla.modules.norm.fused_norm_gate:rms_norm_gated"
    peers = peer("FLA", path, lambda theirs, x, z, weight: theirs(x, z, weight, None))
    return _contest("gated_rmsnorm", {"x": x, "z": z, "weight": normal(128)}, peers)


def _random_offsets(length: int, count: int) -> np.ndarray:
    cuts = np.random.default_rng(0).choice(np.arange(1, length), count - 1, replace=False)
    return np.concatenate([[0], np.sort(cuts), [length]])


_EIGHT = np.arange(9) * 1024

CASES: dict[str, Callable[[], Contest]] = {
    "rule A": partial(rule, 1, 8192),
    "rule B": partial(rule, 1, 32768),
    "rule C": partial(rule, 8, 4096),
    "rule D": partial(rule, 1, 32768, (2, 8)),
    "rule A, g = 0": partial(rule, 1, 8192, decay=False),
    "rule A, 8 sequences": partial(rule, 1, 8192, offsets=_EIGHT),
    "rule A, 128 sequences": partial(rule, 1, 8192, offsets=np.arange(129) * 64),
    "rule A, 8 sequences in 256 offsets": partial(
        rule, 1, 8192, offsets=np.pad(_EIGHT, (0, 247), "edge")
    ),
    "rule A, 256 tokens": partial(rule, 1, 256),
    "rule A, odd length": partial(rule, 1, 5003),
    "rule A, 10 times as long": partial(rule, 1, 81920),
    "rule A, float16": partial(rule, 1, 8192, dtype=torch.float16),
    "rule A, float32": partial(rule, 1, 8192, dtype=torch.float32),
    "rule B, 33 uneven sequences": partial(rule, 1, 32768, offsets=_random_offsets(32768, 33)),
    **{f"decode {batch}": partial(decode, batch) for batch in (1, 64, 256)},
    "conv": conv,
    "norm": norm,
}
