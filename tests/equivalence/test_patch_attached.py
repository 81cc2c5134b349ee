"""Adapters and hooks on the submodules whose weights a patched layer's kernels read."""

import peft
import pytest
import torch
from torch.nn.utils import prune

from tests.support import assert_close
from tests.support.models import (
    GRADIENTS,
    LENGTH,
    OUTPUTS,
    gradients,
    hidden,
    ops_called,
    weighted_sum,
    without_tf32,
)
from tests.support.packs import (
    BOUNDS,
    layers,
    packing,
    separately,
)


@pytest.fixture(autouse=True)
def float32_accuracy():
    with without_tf32():
        yield


def assert_same_every_way(patched, stock, new_cache, device):
    """Whole, packed, and through a cache with padding and single tokens."""
    x = hidden(device, batch=1)
    assert_close(patched(x), stock(x), OUTPUTS)
    for name in ("cu_seq_lens_q", "seq_idx"):
        got = patched(x, **packing(name, BOUNDS, device))
        assert_close(got, separately(stock, x, BOUNDS), OUTPUTS)
    x, cache = hidden(device, length=2 * LENGTH + 2), new_cache()
    real = torch.ones(x.shape[:2], dtype=torch.bool, device=device)
    real[0, :5] = real[1, LENGTH - 1 : LENGTH + 7] = real[0, -2] = False
    pieces = (each.split([LENGTH, LENGTH, 1, 1], dim=1) for each in (x, real))
    got = torch.cat([patched(x, cache, mask) for x, mask in zip(*pieces, strict=True)], dim=1)
    for row, kept in enumerate(real):
        assert_close(got[row, kept], stock(x[None, row, kept])[0], OUTPUTS)


@pytest.mark.filterwarnings("ignore:LoRA adapter added to ConvNd")
def test_a_lora_on_the_convolution(device):
    patched, stock, new_cache = layers(device=device)
    channels = stock.conv1d.in_channels
    config = peft.LoraConfig(r=channels, lora_alpha=channels, target_modules=["conv1d"])
    peft.inject_adapter_in_model(config, patched)
    down, up = (x["default"].weight for x in (patched.conv1d.lora_A, patched.conv1d.lora_B))
    with torch.no_grad():  # An adapter that keeps channels apart equals a change of the weight.
        change = stock.conv1d.weight.flip(0)
        down.copy_(torch.eye(channels, device=device)[..., None] * change)
        up.fill_(1)
        stock.conv1d.weight += change
        assert_same_every_way(patched, stock, new_cache, device)
    x = hidden(device, batch=1)
    got, wanted = (gradients(layer, weighted_sum(layer(x))) for layer in (patched, stock))
    got = got["conv1d.lora_A.default.weight"].diagonal().T
    assert_close(got, wanted["conv1d.weight"][:, 0], GRADIENTS)


def halve_by_hook(module, monkeypatch):
    module.register_forward_hook(lambda module, args, y: y / 2)


def halve_by_forward(module, monkeypatch):
    forward = module.forward
    module.forward = lambda *args: forward(*args) / 2


def halve_by_class(module, monkeypatch):
    stock = getattr(module, "_q7x2_stock_class", type(module))
    forward = stock.forward
    monkeypatch.setattr(stock, "forward", lambda x, *args: forward(x, *args) / (1 + (x is module)))


@pytest.mark.parametrize("halve", [halve_by_hook, halve_by_forward, halve_by_class])
@pytest.mark.parametrize("part", ["conv1d", "forget_gate", "o_norm"])
@torch.no_grad()
def test_what_changes_a_submodules_result(part, halve, monkeypatch, device):
    patched, stock, new_cache = layers("kimi_linear", device)
    halve(patched.get_submodule(part), monkeypatch)
    if part == "forget_gate":
        stock.forget_gate.A_log -= torch.tensor(2.0).log()
    else:
        stock.get_submodule(part).weight /= 2
    assert_same_every_way(patched, stock, new_cache, device)

    x, cache = hidden(device, length=LENGTH + 1), new_cache()
    stock(x[:, :LENGTH], cache)
    patched._q7x2_implementation = "triton"  # A CPU would then take a step in one kernel too.
    assert_close(patched(x[:, LENGTH:], cache), stock(x)[:, LENGTH:], OUTPUTS)


def test_pruning_follows_the_weight_that_is_trained(device):
    (patched, stock, _), x = layers(device=device), hidden(device, batch=1)
    prune.l1_unstructured(patched.conv1d, "weight", 0.5)
    with torch.no_grad():
        patched.conv1d.weight_orig *= 2
        stock.conv1d.weight *= 2 * patched.conv1d.weight_mask
    assert_close(patched(x), stock(x), OUTPUTS)


def test_a_backward_hook_runs_and_the_kernel_returns_without_it(device):
    patched, x, seen = layers(device=device)[0], hidden(device, batch=1), []
    with patched.conv1d.register_full_backward_hook(lambda *args: seen.append(args[0])):
        patched(x).sum().backward()
    assert seen == [patched.conv1d]
    with ops_called() as calls:
        patched(x)
    assert calls[0][0] == "causal_conv1d_split"
