"""Layers that run on flash-linear-attention give the same with q7x2 installed as without.

Their other kernels need a GPU. FLA's own layers are in the package `flash-linear-attention`.
"""

import pytest
import torch
from torch.utils import checkpoint
from transformers.integrations import hub_kernels

from tests.support import assert_close
from tests.support.models import (
    assert_same_gradients,
    gradients,
    small_model,
    tokens,
    weighted_sum,
)
from torch_bridge import fla

pytestmark = pytest.mark.gpu
DEVICE, BOUND = "cuda", 2e-2  # FLA's kernels multiply in TF32.
MODES = {
    "eager": lambda run: run,
    "compiled": lambda run: torch.compile(run, backend="aot_eager"),
    "checkpointed": lambda run: lambda x: checkpoint.checkpoint(run, x, use_reentrant=False),
}


def assert_unchanged(module, run, x, mode, rule):
    def results(run):
        out = run(x)
        return out, gradients(module, weighted_sum(out), **{"x": x} if x.requires_grad else {})

    (wanted, wanted_gradients), before = results(run), fla.calls()
    fla.install()
    try:
        found, found_gradients = results(MODES[mode](run))
    finally:
        fla.uninstall()
    calls = fla.calls() - before
    assert calls[rule, "q7x2"] and {who for _, who in calls} == {"q7x2"}
    assert_close(found, wanted, BOUND)
    assert_same_gradients(found_gradients, wanted_gradients, BOUND)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("offsets", [None, [0, 3, 150]])
@pytest.mark.parametrize(
    ("name", "rule"),
    [("GatedDeltaNet", "chunk_gated_delta_rule"), ("KimiDeltaAttention", "chunk_kda")],
)
def test_flas_layers(name, rule, offsets, mode):
    kind = getattr(pytest.importorskip("fla.layers"), name)
    torch.manual_seed(0)
    layer = kind(64, expand_v=1, head_dim=32, num_heads=2, layer_idx=0).to(DEVICE)
    x = torch.randn(1, 150, 64, device=DEVICE, requires_grad=True)
    packed = {"cu_seqlens": torch.tensor(offsets, device=DEVICE)} if offsets else {}
    assert_unchanged(layer, lambda x: layer(x, **packed)[0], x, mode, rule)


@pytest.mark.parametrize("mode", MODES)
def test_a_transformers_model(mode, monkeypatch):
    pytest.importorskip("fla")
    # torch 2.11 calls any compilation an export, for which transformers would leave FLA.
    monkeypatch.setattr(hub_kernels, "is_torchdynamo_exporting", lambda: False)
    model = small_model("qwen3_5", DEVICE).train()

    def run(ids):
        return model(ids, use_cache=False).logits

    assert_unchanged(model, run, tokens(DEVICE), mode, "chunk_gated_delta_rule")
