"""The ops' cases. On a CPU they are float32 and short."""

import importlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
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
from q7x2_jax._ops.common.reference import l2_normalize
from q7x2_jax.cost._calibration.gates import trained_rates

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
    triton: bool = False,
    invariant: bool = False,
    **options: Any,
) -> Contest:
    in_jax, in_torch = (
        partial(getattr(package, op), **options) for package in (q7x2_jax, torch_bridge)
    )
    xla = Contender("q7x2 xla", partial(in_jax, implementation="xla"), in_jax=True)
    if invariant:
        in_jax, in_torch = (partial(x, batch_invariant=True) for x in (in_jax, in_torch))
    ours = [Contender("q7x2", in_jax, in_jax=True), Contender("q7x2 torch", in_torch)]
    if (
        triton and ON_GPU and torch.cuda.get_device_capability() == (9, 0)
    ):  # Else it is the default.
        ours.append(Contender("q7x2 triton", partial(in_jax, implementation="triton"), in_jax=True))
    return Contest(inputs, [*ours, *[xla] * ON_GPU, *peers], xla, backward)


def rule_inputs(
    batch: int,
    length: int,
    heads: tuple[int, int],
    dtype: torch.dtype = DTYPE,
    sizes: tuple[int, int] = (128, 128),
    gates: str = "trained",
) -> dict[str, Tensor]:
    """Unit q and k. Gates are a `"trained"` model's, `"forget"` within 320 tokens, or `"none"`."""
    q, k = (
        functional.normalize(normal(batch, length, heads[0], sizes[0], dtype=dtype), dim=-1)
        for _ in "qk"
    )
    noise, beta = (normal(batch, length, heads[1], dtype=torch.float32) for _ in range(2))
    g = {
        "trained": -torch.tensor(trained_rates(heads[1]), device=DEVICE) * (noise - 0.5).exp(),
        "forget": functional.logsigmoid(noise) / 16,
        "none": torch.zeros_like(noise),
    }[gates]
    v = normal(batch, length, heads[1], sizes[1], dtype=dtype)
    return {"q": q, "k": k, "v": v, "g": g, "beta": beta.sigmoid()}


def _transformers_rule(theirs: Any, q: Tensor, k: Tensor, v: Tensor, **gates: Tensor) -> Any:
    return theirs(*(x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k)), v, **gates)


def _by_keyword(theirs: Any, **inputs: Any) -> Any:
    return theirs(**inputs)[0]


def rule(
    batch: int,
    length: int,
    heads: tuple[int, int] = (16, 32),
    *,
    offsets: Any = None,
    dtype: torch.dtype = DTYPE,
    normalize: bool = False,
    invariant: bool = False,
    **options: Any,
) -> Contest:
    inputs = rule_inputs(batch, length // SHORTER, heads, dtype if ON_GPU else DTYPE, **options)
    theirs = partial(_by_keyword, use_qk_l2norm_in_kernel=normalize)
    peers = peer("FLA", "fla.ops.gated_delta_rule:chunk_gated_delta_rule", theirs)
    if dtype != torch.float32 and "sizes" not in options:
        peers += peer("FlashQLA", "flash_qla:chunk_gated_delta_rule", theirs)
        peers += [] if normalize else _flashinfer_and_attn_gym(inputs["v"], offsets)
    if offsets is None and not normalize:
        path = "transformers.models.qwen3_5.modeling_qwen3_5:torch_chunk_gated_delta_rule"
        peers += peer("transformers", path, _transformers_rule, on_gpu=False)
    if offsets is None and normalize:
        peers += _jax_stacks()
    if offsets is not None:
        inputs["cu_seqlens"] = torch.tensor(offsets // SHORTER, dtype=torch.int32, device=DEVICE)
    return _contest(
        "chunk_gated_delta_rule",
        inputs,
        peers,
        triton=True,
        invariant=invariant,
        normalize_qk=normalize,
    )


def _flashinfer_and_attn_gym(v: Tensor, offsets: Any) -> list[Contender]:
    """FlashInfer is vLLM's default for prefill. It gets the decays themselves, as it does there."""
    offsets = np.arange(len(v) + 1) * v.shape[1] if offsets is None else offsets
    packed = {"cu_seqlens": torch.tensor(offsets, dtype=torch.int32, device=DEVICE)}
    packed["max_seqlen"] = int(np.diff(offsets).max())

    def in_flashinfer(theirs: Any, cu_seqlens: Any = None, **inputs: Tensor) -> Tensor:
        rows = {name: x.flatten(0, 1) for name, x in inputs.items()}
        return theirs(**rows | {"g": rows["g"].exp()}, **packed).view_as(v)

    def in_attn_gym(theirs: Any, g: Tensor, **inputs: Tensor) -> Tensor:
        return theirs(gate=g, **inputs)[0]

    found = peer("FlashInfer", "flashinfer.gdn_prefill:chunk_gated_delta_rule", in_flashinfer)
    found = [replace(x, has_backward=False) for x in found]
    return found + peer("attn-gym", "attn_gym.linear:chunk_gdn", in_attn_gym)


def _jax_stacks() -> list[Contender]:
    """Their own rules, as their layers call them."""

    def repeated(q: Any, k: Any, v: Any) -> list[Any]:
        return [*(x.repeat(v.shape[2] // x.shape[2], 2) for x in (q, k)), v]

    def in_maxtext(theirs: Any, q: Any, k: Any, v: Any, **gates: Any) -> Any:
        return theirs(q, k, v, **gates, use_qk_norm_in_gdn=True)[0]

    def in_tunix(theirs: Any, q: Any, k: Any, v: Any, **gates: Any) -> Any:
        q, k, v = repeated(*(x.astype("float32") for x in (q, k, v)))
        state = np.zeros((len(v), *k.shape[2:], v.shape[3]), np.float32)
        q, k = l2_normalize(q) * k.shape[3] ** -0.5, l2_normalize(k)
        return theirs(q, k, v, **gates, initial_state=state)[1].astype("bfloat16")

    def in_skyrl(theirs: Any, q: Any, k: Any, v: Any, g: Any, beta: Any) -> Any:
        return theirs(*repeated(q, k, v), g, beta.astype(v.dtype))[0]

    found = peer("MaxText", "maxtext.models.qwen3:jax_chunk_gated_delta_rule", in_maxtext)
    found += peer("tunix", "tunix.models.qwen3p5.model:_chunk_gated_delta_rule", in_tunix)
    found += peer("SkyRL", "skyrl.tx.models.qwen3_5:chunk_gated_delta_rule", in_skyrl)
    return [replace(x, in_jax=True) for x in found]


def tree(lengths: Sequence[int], parents: Sequence[int]) -> Contest:
    """With shape A's heads."""
    offsets, depths = np.cumsum([0, *lengths]) // SHORTER, [0] * len(parents)
    for number, parent in enumerate(parents):
        depths[number] = 0 if parent < 0 else depths[parent] + 1
    as_tensor = partial(torch.tensor, dtype=torch.int32, device=DEVICE)
    inputs = rule_inputs(1, int(offsets[-1]), (16, 32))
    inputs |= {"cu_seqlens": as_tensor(offsets), "parents": as_tensor(parents)}
    plan = {
        "tree_segment_depths": as_tensor(depths),
        "tree_level_sizes": [*Counter(depths).values()],
    }
    plan["tree_n_chunks"] = int(np.ceil(np.diff(offsets) / 64).sum())

    def in_trl(theirs: Any, q: Tensor, k: Tensor, v: Tensor, **rest: Tensor) -> Tensor:
        rows = {
            "tree_cu_seqlens_q": rest.pop("cu_seqlens"),
            "tree_segment_parents": rest.pop("parents"),
        }
        return theirs(None, q, k, v, **rest, **rows, **plan)[0]

    peers = peer("TRL", "trl.kernels.tree_gated_delta_rule:tree_chunk_gated_delta_rule", in_trl)
    return _contest("chunk_gated_delta_rule", inputs, peers, triton=True)


def kda(heads: int, *, bounded: bool = True, invariant: bool = False) -> Contest:
    """Raw inputs. Channels decay by −1e-4 to −1.3 a token; unbounded, one in twenty by about −8."""
    length = 8192 // SHORTER
    inputs = {name: normal(1, length, heads, 128) for name in "qkvg"}
    bias = torch.empty(heads, 128, device=DEVICE).uniform_(-11, -1.5)
    raw_beta = normal(1, length, heads)
    inputs |= {
        "beta": raw_beta.float().sigmoid(),
        "a_log": torch.zeros(heads, device=DEVICE),
        "dt_bias": bias if bounded else bias.masked_fill(torch.rand_like(bias) < 0.05, 8.0),
    }
    bound = -5.0 if bounded else None

    def in_fla(theirs: Any, a_log: Tensor, dt_bias: Tensor, **tokens: Tensor) -> Any:
        gate = {"A_log": a_log, "dt_bias": dt_bias.flatten(), "lower_bound": bound}
        raw = {"use_gate_in_kernel": True, "use_qk_l2norm_in_kernel": True}
        return theirs(**tokens, **gate, **raw, safe_gate=bounded)[0]

    def in_vllm(_: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, **rest: Tensor) -> Tensor:
        """Its fork of FlashKDA, which importing the module has registered."""
        ops, out = torch.ops._flashkda_C, torch.empty_like(v)
        workspace = v.new_empty(ops.get_workspace_size(length, heads), dtype=torch.uint8)
        gate = rest["a_log"], rest["dt_bias"], bound
        ops.fwd(q, k, v, g, raw_beta, 128**-0.5, out, workspace, *gate, offsets)
        return out

    def in_attn_gym(theirs: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, **rest: Tensor) -> Any:
        gym = importlib.import_module("attn_gym.linear.kda")
        g = gym.bound_gate(g, rest["a_log"], rest["dt_bias"], lower_bound=bound)
        return theirs(gym.l2norm(q), gym.l2norm(k), v, g, rest["beta"])[0]

    offsets = torch.tensor([0, length], dtype=torch.int32, device=DEVICE)
    peers = peer("FLA", "fla.ops.kda:chunk_kda", in_fla)
    if bounded:
        found = peer("vLLM", "vllm._flashkda_C:__name__", in_vllm)
        peers += [replace(x, has_backward=False) for x in found]
        peers += peer("attn-gym", "attn_gym.linear:chunk_kda", in_attn_gym)
    return _contest(
        "chunk_gated_delta_rule",
        inputs,
        peers,
        triton=True,
        invariant=invariant,
        normalize_qk=True,
        lower_bound=bound,
    )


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
    "rule E": partial(rule, 1, 8192, (16, 16)),
    "rule F": partial(rule, 1, 8192, (16, 48)),
    "rule OLMo-Hybrid": partial(rule, 1, 8192, (30, 30), sizes=(96, 192)),
    "rule A, all heads forget": partial(rule, 1, 8192, gates="forget"),
    "rule A, g = 0": partial(rule, 1, 8192, gates="none"),
    "rule A, normalize_qk": partial(rule, 1, 8192, normalize=True),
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
    "tree, a prompt and 8 answers": partial(tree, [4096] + [512] * 8, [-1] + [0] * 8),
    "tree, a chain 200 deep": partial(tree, [41] * 192 + [40] * 8, range(-1, 199)),
    "kda 32": partial(kda, 32),
    "same bits, rule A": partial(rule, 1, 8192, invariant=True),
    "same bits, rule C": partial(rule, 8, 4096, invariant=True),
    "same bits, kda 32": partial(kda, 32, invariant=True),
    "kda 96": partial(kda, 96),
    "kda 32, unbounded": partial(kda, 32, bounded=False),
    **{f"decode {batch}": partial(decode, batch) for batch in (1, 64, 256)},
    "conv": conv,
    "norm": norm,
}
