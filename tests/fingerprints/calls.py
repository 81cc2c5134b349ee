"""Sample calls that reach every kernel in each of its variants, and the tests that run them.

A new kernel needs one more call here. Its backward pass is taken too, if it has one.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax

from pallas_kernels import mixer_step as step
from pallas_kernels.delta_rule.common.arguments import Arguments, Tokens
from pallas_kernels.delta_rule.common.states import resumable_size
from pallas_kernels.runtime.card import H100
from q7x2_jax._core.declaration import DECLARATIONS
from q7x2_jax._ops.attention.op import causal_attention  # noqa: F401
from q7x2_jax._ops.conv.op import conv_in_grouped_pool
from q7x2_jax._ops.delta_rule.summary import summarize_shard
from q7x2_jax._ops.products import experts  # noqa: F401
from q7x2_jax._ops.products.row import multiply_rows

OPS = "tests/q7x2_jax/ops/test_"
BRIDGE = "tests/torch_bridge/"
FROM_TORCH = [f"{BRIDGE}core/test_ops.py", f"{BRIDGE}direct/test_unchecked.py"]
PACKING = [f"{OPS}properties_packing.py"]
TREES = [f"{OPS}trees.py"]
SAME_BITS = [f"{OPS}batch_invariant.py", "tests/equivalence/test_same_bits.py"]
POOLS = [f"{OPS}pools.py"]


class Call(NamedTuple):
    function: Callable
    arguments: dict  # By name. Arrays are `jax.ShapeDtypeStruct`s.
    tests: list  # The files that check its values on a GPU.
    has_gradient: bool = False


def op(name, tests, **arguments):
    declaration = DECLARATIONS[name]
    has_gradient = declaration.has_gradient and "state_indices" not in arguments
    tests = tests + FROM_TORCH * declaration.in_torch
    return Call(declaration.function, arguments, tests, has_gradient)


def arrays_of(dtype):
    return lambda *shape: jax.ShapeDtypeStruct(shape, dtype)


f32, bf16, f16, i32 = map(arrays_of, ["float32", "bfloat16", "float16", "int32"])


def packed(*state_shape):
    """Three sequences with states."""
    state = {"initial_state": f32(3, *state_shape), "output_final_state": True}
    return state | {"cu_seqlens": i32(4)}


def pooled(pool, *, snapshots=False, depth=()):
    indices = {"state_indices": i32(3, *depth), "start_indices": i32(3)}
    if snapshots:
        indices |= {"snapshot_at": i32(3), "snapshot_indices": i32(3)}
    return indices | {"initial_state": pool, "cu_seqlens": i32(4)}


def rule_tokens(dtype=bf16, length=8192, heads=(1, 2), sizes=(128, 128), *, gate="head", raw=False):
    (key_heads, value_heads), (key_size, value_size) = heads, sizes
    k, channels = dtype(1, length, key_heads, key_size), [key_size] * (gate == "channel")
    tokens = {"q": k, "k": k, "v": dtype(1, length, value_heads, value_size)}
    tokens["g"] = (dtype if raw else f32)(1, length, value_heads, *channels)
    tokens["beta"] = f32(1, length, value_heads)
    parameters = {"a_log": f32(value_heads), "dt_bias": f32(value_heads, *channels)}
    return tokens | parameters if raw else tokens


def chunked_rule(how, gate):
    tests = [f"{OPS}chunk_rule.py" if gate == "head" else f"{OPS}channel_gates.py", *PACKING]
    tests += [f"{BRIDGE}direct/test_{'mosaic' if how == 'mosaic' else 'assembler'}.py"]

    def call(*shape, raw=False, tests=tests, **options):
        tokens = rule_tokens(*shape, gate=gate, raw=raw)
        return op("chunk_gated_delta_rule", tests, implementation=how, **tokens, **options)

    def edge(reverse):
        def summarize(q, k, v, g, beta, offsets):
            options = {"scale": 0.1, "normalize": True, "chunk": 64, "reverse": reverse}
            call = Arguments(Tokens(q, k, v, g, beta), offsets=offsets)
            return summarize_shard(call, implementation=how, **options)

        parallel = [f"tests/q7x2_jax/parallel/test_{x}.py" for x in ("summary", "parallel")]
        return Call(summarize, rule_tokens(gate=gate) | {"offsets": i32(1, 4)}, parallel)

    yield "plain", call(bf16, 8192, (16, 16))
    yield (
        "packed, float16, raw gates",
        call(f16, 32768, (1, 3), raw=True, normalize_qk=True, **packed(3, 128, 128)),
    )
    yield (
        "pool",
        call(
            raw=True,
            tests=tests + POOLS,
            normalize_qk=True,
            lower_bound=-5.0,
            state_layout="vk",
            **pooled(bf16(9, 2, 128, 128), snapshots=True),
        ),
    )
    yield "tree", call(tests=TREES, cu_seqlens=i32(4), parents=i32(3))
    yield "tree with states", call(tests=TREES, **packed(2, 128, 128), parents=i32(3))
    invariant = {"batch_invariant": True, "tests": SAME_BITS}
    yield "batch-invariant", call(**invariant, normalize_qk=True)
    resumable = f32(9, 2, resumable_size(128, 128, 1 if gate == "head" else 128))
    indices = pooled(resumable, snapshots=True)
    yield "resumable pool", call(f16, **invariant, state_layout="resumable", **indices)
    yield "short", call(bf16, 200, (1, 1), normalize_qk=True)
    yield "edge", edge(reverse=False)
    yield "edge in reverse", edge(reverse=True)
    if (how, gate) != ("mosaic", "channel"):
        yield "other heads", call(bf16, 8192, (1, 2), (96, 192), initial_state=f32(1, 2, 96, 192))
    if how == "triton":
        yield "float32", call(f32)
        yield "small heads", call(bf16, 100, (2, 2), (16, 24), chunk_size=16)


def recurrent_rule():
    tests = [f"{OPS}{x}.py" for x in ("recurrent_rule", "drafts", "channel_gates")] + POOLS

    def call(tokens, **options):
        return op("recurrent_gated_delta_rule", tests, **tokens, **options)._replace(
            has_gradient=False  # It is the chunked rule's.
        )

    state, slot = {"initial_state": f32(1, 2, 128, 128)}, {"state_indices": i32(1)}
    yield "one token", call(rule_tokens(length=1), **state, output_final_state=True)
    yield (
        "one token, pool",
        call(rule_tokens(length=1, gate="channel", raw=True), **state, **slot, normalize_qk=True),
    )
    yield "packed", call(rule_tokens(f16, 9, sizes=(96, 24)), **packed(2, 96, 24))
    yield "drafts", call(rule_tokens(length=4), **state, output_final_state=True)
    by_token = pooled(f32(20, 2, 128, 128), depth=[4])
    for name, dtype in (("drafts", bf16), ("float32", f32)):
        tokens = rule_tokens(dtype, 9, raw=True)
        yield f"{name} by token", call(tokens, **by_token, normalize_qk=True, state_layout="vk")
    batch = {x: arrays_of(y.dtype)(300, *y.shape[1:]) for x, y in rule_tokens(length=1).items()}
    yield "many rows, pool", call(batch, **state, state_indices=i32(300))


def mixer_step():
    tests = ["tests/q7x2_jax/nn/test_gated_delta_net.py", f"{BRIDGE}nn/test_gated_delta_net.py"]

    def call(length, rows, channels=(), conv_state=(3, 512), **options):
        arrays = {"qkv": bf16(1, length, 512), "z": bf16(1, length, 2, 128)}
        arrays |= {"b": bf16(1, length, 2), "g": bf16(1, length, 2, *channels)}
        arrays |= {"conv_weight": f32(512, 4), "a_log": f32(2), "dt_bias": f32(2, *channels)}
        arrays |= {"conv_state": bf16(rows, *conv_state), "state": f32(rows, 2, 128, 128)}
        return op("mixer_step", tests, norm_weight=f32(128), **arrays, **options)

    yield "one token", call(1, 1)
    yield "channel gates", call(2, 1, [128], (512, 4), channels_first=True, activation="sigmoid")
    yield "pool", call(9, 20, cu_seqlens=i32(4), state_indices=i32(3, 4), start_indices=i32(3))

    def by_key_head(conv, state, **arrays):
        """As the Flax layers call it, with donated states."""
        options = {"mixer": step.MixerOptions(128, 1.0, None, 1e-6, "silu"), "spare": (True, True)}
        options |= {"conv_layout": "by key head", "card": H100}
        return step.forward(step.MixerInputs(**arrays), (conv, state), None, None, **options)

    arrays = dict.fromkeys("qkv", bf16(1, 1, 256)) | dict.fromkeys("bg", bf16(1, 1, 2))
    arrays |= {f"{x}_conv": f32(256, 4) for x in "qkv"} | {"z": bf16(1, 1, 2, 128)}
    arrays |= {"a_log": f32(2), "dt_bias": f32(2), "norm_weight": f32(128)}
    arrays |= {"conv": bf16(1, 1, 3, 2, 384), "state": f32(1, 1, 2, 128, 128)}
    yield "by key head", Call(by_key_head, arrays, tests)


def convolution():
    tests, weights = [f"{OPS}conv.py", *PACKING, *POOLS], {"weight": f32(384, 4), "bias": f32(384)}
    x, pool, parts = bf16(1, 900, 384), bf16(20, 3, 384), (128, 128, 128)

    def call(name, **arguments):
        return op(name, tests, **weights | arguments)

    yield "plain", call("causal_conv1d", x=f32(2, 900, 384), bias=None, activation=None)
    yield "packed", call("causal_conv1d", x=x, **packed(3, 384))
    yield "tree", op("causal_conv1d", TREES, x=x, **weights, **packed(3, 384), parents=i32(3))
    yield "pool", call("causal_conv1d", x=x, **pooled(pool, snapshots=True))
    yield "split", call("causal_conv1d_split", x=f16(1, 900, 384), parts=parts)
    yield "by token", call("causal_conv1d_split", x=x, parts=parts, **pooled(pool, depth=[300]))
    yield "update", call("causal_conv1d_update", x=bf16(20, 1, 384), state=pool)
    yield (
        "update, pool",
        call("causal_conv1d_update", x=bf16(3, 1, 384), state=pool, state_indices=i32(3)),
    )

    drafts = {"state_layout": "cw", "num_drafts": 2, "num_accepted_tokens": i32(3)}
    drafts |= {"x": bf16(3, 2, 384), "state": bf16(20, 384, 5), "state_indices": i32(3)}
    yield "drafts", op("causal_conv1d_update", [f"{OPS}conv_pools.py"], **weights, **drafts)

    def grouped(x, weight, pool, slots):
        options = {"activation": "silu", "parts": (384,), "first": 128, "implementation": None}
        return conv_in_grouped_pool(x, weight, None, pool, None, slots, *[None] * 3, **options)

    arrays = {"x": x, "weight": f32(384, 4), "pool": bf16(20, 3, 3, 512), "slots": i32(1, 1)}
    yield "pool by key head", Call(grouped, arrays, ["tests/q7x2_jax/nn/test_gated_delta_net.py"])


def gating():
    tests, q, b = [f"{OPS}gating.py"], bf16(2, 900, 2, 96), bf16(2, 900, 4)
    gates = {"b": b, "a": b, "a_log": f32(4), "dt_bias": f32(4)}
    yield "with q and k", op("fused_gdn_gating", tests, q=q, k=q, **gates)
    yield "gates alone", op("gdn_gates", tests, **gates, beta_scale=2.0)


def norm():
    tests, x, y = [f"{OPS}gated_norm.py"], bf16(2, 900, 128), f16(2, 900, 96)
    yield "silu", op("gated_rmsnorm", tests, x=x, z=x, weight=f32(128))
    yield "sigmoid", op("gated_rmsnorm", tests, x=y, z=y, activation="sigmoid")


def padding_mask():
    for dtype in ("bool", "int32", "float32"):
        arrays = {"hidden_states": bf16(2, 900, 96), "attention_mask": arrays_of(dtype)(2, 903)}
        yield dtype, op("apply_padding_mask", [f"{OPS}padding.py"], **arrays)


def rope():
    def call(rotary_dim, **options):
        arrays = {"qkv": bf16(2, 900, 8 * 128), "cos_sin_cache": f32(900, rotary_dim)}
        options |= {"positions": i32(2, 900), "num_q_heads": 4, "num_kv_heads": 2}
        return op("split_qkv_rmsnorm_rope", [f"{OPS}rope.py"], **arrays, **options)

    yield "halves", call(128, q_weight=f32(128), k_weight=f32(128))
    yield "interleaved", call(48, k_bias=f32(128), k_weight=f32(128), interleaved=True)


def parametric_attention():
    tests, x = [f"{OPS}parametric_attention.py"], {"x": f32(9000, 96)}
    keys = {"keys": f32(9000, 24), "query": f32(24), "lengths": i32(3000), "logit_clip": 2.0}
    for name in ("parametric_attention", "parametric_attention_pool"):
        yield name, op(name, tests, **x, query=f32(96), lengths=i32(9))
        yield f"{name}, with keys", op(name, tests, **x, **keys)


def patch_embed():
    def call(dtype, image, patch, **options):
        arrays = {"x": dtype(64, 3, *image), "weight": dtype(768, 3, *patch), "bias": f32(768)}
        tests = [f"{OPS}patch_embed.py", f"{BRIDGE}core/test_patch_embed.py"]
        return op("patch_embed", tests, **arrays | options)

    yield "bfloat16", call(bf16, (224, 224), (16, 16), bias=None)
    yield "mixed and wide", call(bf16, (32, 32), (4, 4), weight=f32(4200, 3, 4, 4), bias=None)
    yield "wide", call(f32, (32, 32), (8, 8), weight=f32(4200, 3, 8, 8), bias=None)
    yield "narrow", call(f32, (226, 228), (4, 4))
    yield "long", call(f32, (4, 128, 128), (2, 32, 32), precision="tf32x3")
    for precision in ("tf32", "tf32x3", "float32"):
        yield precision, call(f32, (224, 224), (16, 16), precision=precision)


def products():
    tests = [f"{OPS}products.py"]
    for name, dtype, rows in (("bfloat16", bf16, 4096), ("float32", f32, 8)):
        arrays = {"x": dtype(1, rows, 512), "weight": dtype(1, 8, 512, 200), "offsets": i32(1, 9)}
        yield f"experts, {name}", op("expert_products", tests, **arrays)
    row = {"x": bf16(1, 1, 5000), "w0": bf16(512, 5000), "w1": bf16(24, 5000)}
    yield "one row, transposed", op("row_products", tests, **row)
    few = {"x": bf16(1, 70, 1024), "weight": bf16(1024, 512)}
    yield "few rows", Call(lambda x, weight: multiply_rows(x, [weight], False, None), few, tests)


def attention():
    def call(dtype, length, keys, sizes=(256, 256), **mask):
        arrays = {"q": dtype(2, length, 2, 3, sizes[0]), "k": dtype(2, keys, 2, sizes[0])}
        tests = [f"{OPS}attention.py"]
        return op("causal_attention", tests, **arrays, v=dtype(2, keys, 2, sizes[1]), **mask)

    yield "causal", call(f32, 900, 900)
    yield "packed", call(bf16, 4096, 4096, ends=i32(2, 4096))
    yield "cache", call(f16, 1, 900, (192, 128), last=i32(2, 1))


def calls():
    groups = {
        f"rule, {how}, {gate} gate": chunked_rule(how, gate)
        for how in ("mosaic", "triton")
        for gate in ("head", "channel")
    }
    for group in (
        *(recurrent_rule, mixer_step, convolution, gating, norm, padding_mask, rope),
        *(parametric_attention, patch_embed, products, attention),
    ):
        groups[group.__name__.replace("_", " ")] = group()
    return {f"{group}, {name}": call for group, own in groups.items() for name, call in own}
