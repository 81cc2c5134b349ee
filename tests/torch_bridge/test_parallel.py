"""Rows that are cut along time over the ranks of a process group, against a call on whole rows."""

import copy
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import torch_bridge
from tests.support import assert_close
from tests.support.ranks import on_ranks
from tests.support.samples import tensors_of
from torch_bridge import fla, nn, parallel

TOKENS = "q", "k", "v", "g", "beta", "x"
PART = 8
any_count = pytest.mark.parametrize("count", [2, 3, 4])


@pytest.fixture
def random(device):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device)


def own(group, x):
    return x.chunk(group.size(), dim=1)[group.rank()]


def cut(group, arguments):
    return {name: own(group, x) if name in TOKENS else x for name, x in arguments.items()}


def assert_as_one_rank(count, run, arguments, parameters=(), bound=1e-4):
    """`run(group, **arguments)` gives the output and any states. Whole rows have the group None."""
    floats = {k: x for k, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()}
    floats = {name: x.requires_grad_() for name, x in (floats | dict(parameters)).items()}
    wanted, found = tensors_of(run(None, **arguments)), {}
    weights = [torch.arange(x.numel()).sin().view(x.shape).to(x) for x in wanted]

    def on_rank(group):
        got = tensors_of(run(group, **cut(group, arguments)))
        # The ranks' losses add up to the whole one, though only one of them has the states in it.
        shares = [own(group, weights[0]), *(x * (group.rank() == 1) for x in weights[1:])]
        found[group.rank()] = got, torch.autograd.grad(got, list(floats.values()), shares)

    on_ranks(count, on_rank)
    results, gradients = zip(*map(found.get, range(count)), strict=True)
    assert_close(torch.cat([x[0] for x in results], dim=1), wanted[0], bound)
    for got in results:
        assert [x.dtype for x in got] == [x.dtype for x in wanted]
        for state, right in zip(got[1:], wanted[1:], strict=True):
            assert_close(state, right, bound)
    right = torch.autograd.grad(wanted, list(floats.values()), weights)
    for name, whole, *shares in zip(floats, right, *gradients, strict=True):
        assert_close(sum(shares), whole, bound, name)


def op(name):
    def run(group, **arguments):
        if group is None:
            return getattr(torch_bridge, name)(**arguments)
        return getattr(parallel, name)(**arguments, group=group)

    return run


def rule_inputs(random, count, batch=2, channels=()):
    """Its heads remember for longer than a row, so that a lost state shows."""
    rows = batch, count * PART
    x = {"q": random(*rows, 1, 16), "k": random(*rows, 1, 16), "v": random(*rows, 2, 16)}
    return x | {"g": -random(*rows, 2, *channels).abs() / 64, "beta": random(*rows, 2).sigmoid()}


def offsets(count, device):
    """Padding on both sides, an empty sequence, one that starts at a cut, and ones that cross."""
    total = count * PART
    return torch.tensor([[1, 7, 7, total - 2], [0, PART, total - 7, total]], device=device)


def packed(random, count, *state_shape):
    states = {"initial_state": random(6, *state_shape), "output_final_state": True}
    return states | {"cu_seqlens": offsets(count, states["initial_state"].device)}


@any_count
def test_the_rule(count, random):
    x = rule_inputs(random, count) | {"normalize_qk": True}
    assert_as_one_rank(count, op("chunk_gated_delta_rule"), x)


@any_count
def test_the_packed_rule_with_raw_channel_gates_and_states(count, random):
    x = rule_inputs(random, count, channels=[16]) | packed(random, count, 2, 16, 16)
    for name in ("g", "v"):
        x[name][0, 0] = x[name][0, -2:] = torch.nan  # Padding.
    x |= {"a_log": random(2), "dt_bias": random(2, 16) - 5, "state_layout": "vk", "scale": 2.0}
    assert_as_one_rank(count, op("chunk_gated_delta_rule"), x | {"normalize_qk": True})


@pytest.mark.hopper
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("channels", [[], [128]])
def test_the_mosaic_kernels(channels, random):
    rows = 1, 3 * 1000, 2
    x = {name: random(*rows, 128).bfloat16() for name in "qkv"}
    x |= {"g": -random(*rows, *channels).abs() / 2000, "beta": random(*rows).sigmoid() / 16}
    x["cu_seqlens"] = torch.tensor([0, 300, 2500, 3000], device="cuda")
    x |= {"normalize_qk": True, "implementation": "mosaic"}
    assert_as_one_rank(3, op("chunk_gated_delta_rule"), x, bound=2e-2)


@any_count
def test_the_packed_convolution(count, random):
    x = {"x": random(2, count * PART, 8), "weight": random(8, 4), "bias": random(8)}
    assert_as_one_rank(count, op("causal_conv1d"), x | packed(random, count, 3, 8))


@any_count
def test_the_convolution_on_parts_shorter_than_its_window(count, random):
    x = {"x": random(2, count, 8), "weight": random(8, 4), "initial_state": random(2, 3, 8)}
    assert_as_one_rank(count, op("causal_conv1d"), x | {"output_final_state": True})


def make_layer(device, kind=nn.GatedDeltaNet):
    torch.manual_seed(0)
    heads = {"num_k_heads": 1, "num_v_heads": 2, "head_k_dim": 16, "head_v_dim": 16}
    layer = kind(8, **heads) if kind is nn.GatedDeltaNet else kind(8, num_heads=2, head_dim=16)
    for name, parameter in layer.named_parameters():
        if "dt_bias" in name:
            parameter.data.fill_(-6)
    return layer.to(device)


def assert_same_layer(count, random, layer, run, sequences=0, bound=1e-3):
    """`run(group, x, cache)` calls the layer."""
    arguments = {"x": random(2, count * PART, 8)}
    if sequences:
        arguments |= {k: random(*x.shape) for k, x in layer.init_cache(sequences)._asdict().items()}

    def with_cache(group, x, **cache):
        return run(group, x, tuple(cache.values()) or None)

    assert_as_one_rank(count, with_cache, arguments, layer.named_parameters(), bound)


@any_count
def test_a_packed_layer_with_a_cache(count, random, device):
    layer = make_layer(device)

    def run(group, x, cache):
        return layer(x, cache=cache, cu_seqlens=offsets(count, device), group=group)

    assert_same_layer(count, random, layer, run, sequences=6)


@pytest.mark.parametrize("is_cut", [False, True])
def test_a_masked_layer_with_a_cache(is_cut, random, device):
    """Whole parts are padding, and one has fewer real tokens than the convolution has taps."""
    layer, mask = make_layer(device, nn.KimiDeltaAttention), torch.ones(2, 4 * PART, device=device)
    mask[0, 7:20] = mask[0, 21:26] = mask[1, :16] = mask[1, 22:] = 0

    def run(group, x, cache):
        given = own(group, mask) if group is not None and is_cut else mask
        return layer(x, cache=cache, attention_mask=given, group=group)

    assert_same_layer(4, random, layer, run, sequences=2)


@pytest.mark.parametrize("mode", ["checkpointed", "compiled", "autocast"])
def test_a_layer_as_trainers_run_it(mode, random, device):
    layer = make_layer(device)
    runs = {
        "checkpointed": partial(checkpoint, layer, use_reentrant=False),
        "compiled": torch.compile(layer, backend="eager"),
    }

    def run(group, x, cache):
        with torch.autocast(device, torch.bfloat16, enabled=mode == "autocast"):
            return (layer if group is None else runs.get(mode, layer))(x, group=group)

    assert_same_layer(2, random, layer, run, bound=2e-2 if mode == "autocast" else 1e-3)


def context(group, bounds, device):
    """FLA's, or where FLA is missing one with the fields that it would have."""
    rank, whole = group.rank(), torch.tensor(bounds, device=device)
    if find_spec("fla"):
        from fla.ops.cp.context import get_cp_cu_seqlens

        return get_cp_cu_seqlens(whole, world_size=group.size(), rank=rank, group=group)
    first, last = rank * PART, (rank + 1) * PART
    local = whole.clamp(first, last).unique().int() - first
    edges = {"is_first_rank": first in bounds, "is_last_rank": last in bounds}
    return SimpleNamespace(group=group, cu_seqlens=local, cu_seqlens_cpu=local.cpu(), **edges)


@pytest.mark.parametrize("bounds", [[0, 2, 31, 32], [0, 8, 20, 24], [0, 16]])
@pytest.mark.parametrize(
    ("name", "channels"), [("chunk_gated_delta_rule", []), ("chunk_kda", [16])]
)
def test_flas_context(name, channels, bounds, random, device, request):
    """Where FLA is installed, through its own function."""
    rule, count = getattr(fla, name), bounds[-1] // PART
    if find_spec("fla"):
        rule = getattr(pytest.importorskip("fla.ops"), name)
        fla.install()
        request.addfinalizer(fla.uninstall)

    def run(group, **x):
        x["use_qk_l2norm_in_kernel"] = True
        if group is None:
            return rule(**x, cu_seqlens=torch.tensor(bounds, device=device))
        return rule(**x, cp_context=context(group, bounds, device))

    assert_as_one_rank(count, run, rule_inputs(random, count, 1, channels))


@any_count
def test_one_ranks_bad_argument_raises_on_all(count, random, device):
    whole, layer, total = rule_inputs(random, count, 1), make_layer(device), count * PART
    frozen, weight = copy.deepcopy(layer).requires_grad_(False), random(8, 4)
    tensor, state = partial(torch.tensor, device=device), random(1, 3, 8)

    def on_rank(group):
        x = cut(group, whole)
        rule, h = partial(parallel.chunk_gated_delta_rule, **x, group=group), x["q"][:, :, 0, :8]
        conv = partial(parallel.causal_conv1d, h, weight, group=group, cu_seqlens=tensor([0, 9]))
        called = partial(lambda layer=layer, **call: layer(**call), x=h, group=group)
        together, apart = (context(group, [*range(0, total + 1, n)], device) for n in (total, 4))
        in_context = partial(fla.chunk_gated_delta_rule, **x, cp_context=together)
        for call, bad, message in [
            (rule, {"beta": x["beta"][..., :1]}, "beta must have shape"),
            (rule, {"q": None}, "q must be a tensor"),
            (rule, {name: each[:, 1:] for name, each in x.items()}, "q must be alike"),
            (rule, {"v": x["v"].detach().requires_grad_()}, "with a gradient on rank 1"),
            (rule, {"normalize_qk": True}, "False on rank 0 and True on rank 1"),
            (conv, {"cu_seqlens": tensor([0, 8])}, r"\[0, 8\] on rank 1"),
            (conv, {"cu_seqlens": tensor([0, 99])}, f"T={total}, got 99"),
            (partial(conv, initial_state=state), {"initial_state": state * 2}, "the checksum"),
            (called, {"x": h[..., :7]}, "x must have shape"),
            (called, {"layer": frozen}, "with a gradient on rank 0"),
            (called, {"attention_mask": tensor([[1] * 9])}, "this rank's 8 columns"),
            (called, {"segment_ids": tensor([[1] * 8])}, "segment_ids and group"),
            (in_context, {"allow_neg_eigval": True}, "needs use_beta_sigmoid_in_kernel"),
            (in_context, {"output_final_state": True}, "goes with neither"),
            (in_context, {"cp_context": apart}, "from the same cu_seqlens"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                call(**bad if group.rank() == 1 else {})

    on_ranks(count, on_rank)


def test_a_group_of_one_rank(random, device, monkeypatch):
    """On a GPU it is NCCL's, which takes no two ranks on one card."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    x = {"x": random(2, PART, 8), "weight": random(8, 4), "output_final_state": True}
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), world_size=1, rank=0)
    try:
        got = parallel.causal_conv1d(**x, group=dist.group.WORLD)
    finally:
        dist.destroy_process_group()
    assert all(map(torch.equal, got, torch_bridge.causal_conv1d(**x)))
    with pytest.raises(TypeError, match="group must be a process group"):
        parallel.causal_conv1d(**x, group=None)
