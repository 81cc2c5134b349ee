"""A server's steps on a pool, from torch. Run `python -m benchmarks.serving`.

The rules have 16 key and 32 value heads of 128, and a float32 pool with the values first.
"""

import argparse
import importlib
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torch_bridge
from benchmarks import clock
from benchmarks.contest import relative_error
from benchmarks.ops import DTYPE, normal, rule_inputs

BATCH, PROMPT, HEADS = 256, 2048, (16, 32)
_BOUND = 5e-3
Case = tuple[str, Callable[[], Any]]

recurrent = partial(torch_bridge.recurrent_gated_delta_rule, state_layout="vk")
chunked = partial(torch_bridge.chunk_gated_delta_rule, state_layout="vk")


def _indices(values: Any) -> Tensor:
    return torch.as_tensor(values, dtype=torch.int32, device=clock.DEVICE)


def rule_cases() -> Iterator[Case]:
    pool = normal(5 * BATCH + 1, HEADS[1], 128, 128, dtype=torch.float32)
    slots = _indices(torch.randperm(5 * BATCH) + 1).view(5, BATCH)  # vLLM's slot 0 is padding.
    own, drafts = slots[0], slots[1:].T.contiguous()

    def step(length: int, **indices: Tensor) -> Callable[[], Any]:
        return partial(
            recurrent, **rule_inputs(BATCH, length, HEADS), initial_state=pool, **indices
        )

    yield "one token", step(1, state_indices=own)
    yield "4 drafts, a state for each", step(4, state_indices=drafts, start_indices=own)
    yield "4 drafts, nothing written", step(4, state_indices=-drafts, start_indices=own)
    yield "8 tokens, one state written", step(8, state_indices=own)
    tokens = rule_inputs(BATCH, 1, (32, 32)) | {"g": normal(BATCH, 1, 32, 128)}
    raw = {"a_log": normal(32), "dt_bias": normal(32, 128), "normalize_qk": True}
    yield (
        "one token, a gate for each channel",
        partial(recurrent, **tokens, **raw, initial_state=pool, state_indices=own),
    )

    def prefill(tokens: Any, count: int, **offsets: Tensor) -> Callable[[], Any]:
        return partial(chunked, **tokens, initial_state=pool, state_indices=own[:count], **offsets)

    yield "prefill of 8 × 4,096", prefill(rule_inputs(8, 4096, HEADS), 8)
    yield "prefill of 2,048", prefill(rule_inputs(1, PROMPT, HEADS), 1)
    tokens, offsets = rule_inputs(1, BATCH - 1 + PROMPT, HEADS), _mixed_offsets()
    yield "255 single tokens and that prefill", prefill(tokens, BATCH, cu_seqlens=offsets)


def _beside_vllm(kernels: Any, length: int) -> dict[str, Callable[[], Any]]:
    """Both start from raw gates and the number of accepted drafts, and return outputs and pool."""
    q, k, v = (normal(BATCH, length, heads, 128) for heads in (HEADS[0], *HEADS))
    a, b = (normal(BATCH, length, HEADS[1]) for _ in "ab")
    a_log, dt_bias = (normal(HEADS[1], dtype=torch.float32) - shift for shift in (0, 4))
    slots = _indices(torch.randperm(BATCH * length) + 1).view(BATCH, length)
    accepted = _indices(torch.randint(length, (BATCH,)) + 1)
    pool = normal(BATCH * length + 1, HEADS[1], 128, 128, dtype=torch.float32)
    raw = {"g": a, "a_log": a_log, "dt_bias": dt_bias, "normalize_qk": True}
    step = partial(recurrent, q, k, v, **raw, initial_state=pool.clone())
    common = {"initial_state": pool, "use_qk_l2norm_in_kernel": True}
    if length == 1:
        qkv, own = torch.cat([q, k, v], dim=2).flatten(1), slots[:, 0]
        return {
            "q7x2": lambda: step(beta=b.float().sigmoid(), state_indices=own),
            "vLLM": partial(
                kernels.fused_recurrent_gated_delta_rule_packed_decode,
                *(qkv, a[:, 0], b[:, 0], a_log, dt_bias, 128**-0.5),
                **common,
                out=torch.empty_like(v),
                ssm_state_indices=own,
            ),
        }
    before = torch.arange(BATCH, device=clock.DEVICE) * length - 1
    return {
        "q7x2": lambda: step(
            beta=b.float().sigmoid(),
            state_indices=slots,
            start_indices=slots.take(before + accepted),
        ),
        "vLLM": partial(
            kernels.fused_sigmoid_gating_delta_rule_update,
            *(a_log, a, b, dt_bias, q, k, v),
            **common,
            ssm_state_indices=slots,
            num_accepted_tokens=accepted,
        ),
    }


def vllm_cases() -> Iterator[Case]:
    """vLLM's Triton kernels, if it is installed. That for one token is its default."""
    try:
        kernels = importlib.import_module("vllm.third_party.flash_linear_attention.ops")
    except ImportError:
        return
    for name, length in (("one token", 1), ("4 drafts", 4)):
        calls = _beside_vllm(kernels, length)
        errors = list(map(relative_error, *(call() for call in calls.values())))
        print("{}: outputs differ from vLLM's by {:.1e}, and pools by {:.1e}".format(name, *errors))
        if max(errors) > _BOUND:
            sys.exit("WRONG")
        yield from ((f"raw gates, {name}: {whose}", call) for whose, call in calls.items())


def _mixed_offsets() -> Tensor:
    return _indices([*range(BATCH), BATCH - 1 + PROMPT])


def make_layer(**options: Any) -> Any:
    return torch_bridge.nn.GatedDeltaNet(
        2048, num_k_heads=16, num_v_heads=32, head_k_dim=128, head_v_dim=128, **options
    ).to(clock.DEVICE, DTYPE)


def layer_cases() -> Iterator[Case]:
    layer = make_layer()
    pool, slots = layer.init_cache(BATCH), _indices(range(BATCH))

    def step(batch: int, length: int, count: int, **offsets: Tensor) -> Callable[[], Any]:
        x = normal(batch, length, 2048)
        return partial(layer, x, cache=pool, state_indices=slots[:count], **offsets)

    yield "layer: batch 1", partial(layer, normal(1, 1, 2048), cache=layer.init_cache(1))
    for batch in (1, 64, BATCH - 1):
        yield f"layer: batch {batch} in a pool", step(batch, 1, batch)
    yield "layer: prefill of 2,048", step(1, PROMPT, 1)
    yield (
        "layer: those two at once",
        step(1, BATCH - 1 + PROMPT, BATCH, cu_seqlens=_mixed_offsets()),
    )


def same_bits_cases() -> Iterator[Case]:
    """Four rows are at each of a chunk's 64 places, which makes any step an average one."""
    slots, x = _indices(range(BATCH)), normal(BATCH, 1, 2048)
    mask = torch.arange(64, device=clock.DEVICE) < slots[:, None] % 64
    for name, invariant in (("ordinary", False), ("batch-invariant", True)):
        layer = make_layer(batch_invariant=invariant)
        step = partial(layer, cache=layer.init_cache(BATCH), state_indices=slots)
        step(normal(BATCH, 64, 2048), attention_mask=mask)
        yield f"same bits: batch {BATCH}, {name}", partial(step, x)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("cases", nargs="?", default="", help="a pattern over the cases' names")
    parser.add_argument("--kernels", action="store_true", help="also print each kernel's time")
    arguments = parser.parse_args()
    if not clock.ON_GPU:
        sys.exit("These cases need a GPU.")
    cases = {
        name: x
        for name, x in (*rule_cases(), *vllm_cases(), *layer_cases(), *same_bits_cases())
        if re.search(arguments.cases, name)
    }
    for call in cases.values():
        clock.finish(call)
    print(torch.cuda.get_device_name())
    for name, (us, kernels) in zip(cases, clock.microseconds(list(cases.values())), strict=True):
        print(f"{name:44}{us:8.1f} µs")
        if arguments.kernels:
            print("   ", ", ".join(f"{kernel[:32]} {us:.1f}" for kernel, us in kernels.items()))


if __name__ == "__main__":
    main()
