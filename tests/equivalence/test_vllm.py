"""The recipes of docs/serving.md, against vLLM's own kernels where it is installed."""

import pytest
import torch

import torch_bridge
from tests.support import assert_close

pytestmark = pytest.mark.gpu
DRAFTS, SEQUENCES = 3, 6


def steps():
    """Each step's offsets, and how many tokens of the step before were accepted."""
    torch.manual_seed(0)
    lengths = torch.ones(SEQUENCES, dtype=torch.int32, device="cuda")
    for _ in range(5):
        accepted = (torch.rand(SEQUENCES, device="cuda") * lengths).int() + 1
        lengths = torch.randint_like(lengths, 1, DRAFTS + 2)
        yield torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int(), accepted


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda").to(dtype)


@pytest.mark.parametrize("layout", ["wc", "cw"])
def test_the_convolution_in_speculative_steps(layout):
    vllm = pytest.importorskip("vllm.model_executor.layers.mamba.ops.causal_conv1d")
    shape = (3 + DRAFTS, 600) if layout == "wc" else (600, 3 + DRAFTS)
    pages = normal(9, 2, *shape)  # Other layers' states lie between the slots.
    own_pages, weight, bias = pages.clone(), normal(600, 4), normal(600)
    slots = torch.tensor([5, 1, 8, 2, 7, 0], dtype=torch.int32, device="cuda")
    for offsets, accepted in steps():
        x = normal(int(offsets[-1]), 600)
        got, _ = torch_bridge.causal_conv1d_update(
            *(x[None], own_pages[:, 0], weight, bias),
            cu_seqlens=offsets,
            state_indices=slots.where(slots != 0, -1),
            state_layout=layout,
            num_drafts=DRAFTS,
            num_accepted_tokens=accepted,
        )
        wanted = vllm.causal_conv1d_update(
            *(x, pages[:, 0].mT if layout == "wc" else pages[:, 0], weight, bias, "silu"),
            conv_state_indices=slots,
            num_accepted_tokens=accepted,
            query_start_loc=offsets,
            max_query_len=DRAFTS + 1,
        )
        assert_close(got[0, : offsets[-2]], wanted[: offsets[-2]], 5e-3)
        assert torch.equal(own_pages, pages)


def test_the_rule_in_speculative_steps():
    vllm = pytest.importorskip("vllm.third_party.flash_linear_attention.ops.fused_sigmoid_gating")
    pool = normal(SEQUENCES * (DRAFTS + 1) + 1, 4, 128, 128, dtype=torch.float32)
    own_pool, a_log, dt_bias = pool.clone(), normal(4).float(), normal(4).float() - 4
    slots = torch.randperm(len(pool) - 1, device="cuda").int().view(SEQUENCES, -1) + 1
    for offsets, accepted in steps():
        q, k, v = (normal(1, int(offsets[-1]), heads, 128) for heads in (2, 2, 4))
        a, b = normal(2, 1, int(offsets[-1]), 4)
        got, _ = torch_bridge.recurrent_gated_delta_rule(
            *(q, k, v),
            g=a,
            beta=b.float().sigmoid(),
            a_log=a_log,
            dt_bias=dt_bias,
            normalize_qk=True,
            cu_seqlens=offsets,
            initial_state=own_pool,
            state_layout="vk",
            state_indices=slots,
            start_indices=slots[torch.arange(SEQUENCES), accepted - 1],
        )
        wanted, _ = vllm.fused_sigmoid_gating_delta_rule_update(
            *(a_log, a, b, dt_bias, q, k, v),
            initial_state=pool,
            cu_seqlens=offsets,
            ssm_state_indices=slots,
            num_accepted_tokens=accepted,
            use_qk_l2norm_in_kernel=True,
        )
        assert_close(got, wanted, 5e-3)
        assert_close(own_pool, pool, 5e-3)
