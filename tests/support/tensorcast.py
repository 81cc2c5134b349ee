"""Sample calls of the TensorCast-compatible ops."""

import torch

BATCH, LENGTH, CHANNELS, TAPS, KEY_HEADS, HEADS, SIZE = 2, 5, 24, 4, 2, 4, 16


def tensorcast_samples(device):
    """`(args, kwargs)` by op name. Every float argument but a mask or a state needs a gradient."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(device)

    def leaf(*shape, change=lambda x: x):
        return change(normal(*shape)).requires_grad_()

    def conv(length):
        def given():
            return leaf(BATCH, CHANNELS, length), TAPS, leaf(CHANNELS, TAPS), leaf(CHANNELS)

        return [
            (given()[:3], {}),
            ((*given(), normal(BATCH, CHANNELS, TAPS - 1)), {}),
            (given(), {"state": normal(BATCH, CHANNELS, TAPS)}),
        ]

    def rule(*options):
        def given():
            q, k, v = (leaf(BATCH, LENGTH, HEADS, SIZE, change=lambda x: x / 4) for _ in "qkv")
            beta = leaf(BATCH, LENGTH, HEADS, change=torch.sigmoid)
            return q, k, v, beta, leaf(BATCH, LENGTH, HEADS, change=lambda x: -x.abs() / 8)

        state = BATCH, HEADS, SIZE, SIZE
        return [
            ((*given(), *options, 0, 1), {}),
            ((*given(), *options, 1, 1), {"state": normal(*state)}),
            ((*(x.detach() for x in given()), *options, 1, 1), {"state": normal(*state)}),
        ]

    def norm(weight):
        return (*(leaf(BATCH, LENGTH, HEADS, SIZE) for _ in "xz"), weight, 1e-5), {}

    mask = torch.arange(LENGTH, device=device) >= torch.tensor([[0], [2]], device=device)
    gating = (
        *(leaf(BATCH, LENGTH, KEY_HEADS, SIZE) for _ in "qk"),
        *(leaf(BATCH, LENGTH, HEADS) for _ in "ba"),
        leaf(HEADS),
        leaf(HEADS),
        HEADS,
    )
    return {
        "_snapshot": [((leaf(BATCH, CHANNELS, TAPS, change=lambda x: x.mT),), {})],
        "linear_attn_apply_padding_mask": [((leaf(BATCH, LENGTH, CHANNELS), mask), {})],
        "linear_attn_causal_conv": conv(LENGTH),
        "linear_attn_causal_conv_update": conv(1),
        "linear_attn_fused_gdn_gating": [(gating, {})],
        "linear_attn_chunk_gated_delta_rule": rule(64),
        "linear_attn_recurrent_gated_delta_rule": rule(),
        "linear_attn_gated_rmsnorm": [norm(leaf(SIZE)), norm(None)],
    }
