"""`segment_ids` on the torch ops and the layer."""

import pytest
import torch

import q7x2_jax
import torch_bridge
from tests.support import as_numpy, assert_close, exact_with_gradients
from tests.support.models import HIDDEN, OUTPUTS, SIZES, remember
from tests.support.rule import SEGMENT_IDS, segments_of
from tests.support.samples import samples

NAMES = ["chunk_gated_delta_rule", "recurrent_gated_delta_rule", "causal_conv1d"]


def inputs(name, device):
    batch, length = SEGMENT_IDS.shape
    args, kwargs = samples(device, batch, length)[name][0]
    if name == "causal_conv1d":
        return dict(zip(("x", "weight", "bias"), args, strict=True))
    q, k, v = args
    return {"q": q, "k": (k / 8).detach().requires_grad_(), "v": v} | {
        x: kwargs[x] for x in ("g", "beta")
    }


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_ops_equal_their_definitions_with_nan_in_the_padding(name, mode, device):
    tensors, ids = inputs(name, device), torch.tensor(SEGMENT_IDS, device=device).long()
    for x in tensors.values():
        if x.shape[:2] == ids.shape:
            x.detach()[ids == 0] = torch.nan
    op = getattr(torch_bridge, name)
    if mode == "compiled":
        op = torch.compile(op, fullgraph=True, backend="aot_eager", dynamic=True)
    out, state = op(**tensors, segment_ids=ids)
    assert state is None
    cotangent = torch.randn_like(out)
    cotangent[ids == 0] = torch.nan
    found = torch.autograd.grad(out, list(tensors.values()), cotangent)
    arrays = {key: as_numpy(x) for key, x in tensors.items()} | {"segment_ids": SEGMENT_IDS}
    (wanted,), exact = exact_with_gradients(getattr(q7x2_jax.reference, name), arrays, [cotangent])
    assert_close(out, wanted, 1e-4)
    for key, got in zip(tensors, found, strict=True):
        assert_close(got, exact[key], 1e-3 if key in ("g", "beta") else 1e-4, key)


@torch.no_grad()
def test_the_layer_runs_each_sequence_alone(device):
    torch.manual_seed(0)
    layer = torch_bridge.nn.GatedDeltaNet(HIDDEN, **SIZES, device=device)
    remember(layer)
    ids = torch.tensor(SEGMENT_IDS, device=device)
    x = torch.randn(*ids.shape, HIDDEN, device=device)
    y, _ = layer(x.masked_fill(ids[..., None] == 0, torch.nan), segment_ids=ids)
    assert not y[ids == 0].any()
    for row, span in segments_of(SEGMENT_IDS):
        wanted = layer(x.roll(-span.start, 1))[0][row, : span.stop - span.start]
        assert_close(y[row, span], wanted, OUTPUTS)


@pytest.mark.parametrize("name", NAMES[::2])
def test_states_go_to_the_first_sequence_and_come_from_the_last(name, device):
    shape = (3, 24) if name == "causal_conv1d" else (4, 16, 32)
    state = torch.randn(2, *shape, device=device, requires_grad=True)
    tensors = inputs(name, device) | {"initial_state": state}
    ids = torch.tensor(SEGMENT_IDS, device=device)
    results = getattr(torch_bridge, name)(**tensors, segment_ids=ids, output_final_state=True)
    cotangents = [torch.randn_like(x) for x in results]
    found = torch.autograd.grad(results, list(tensors.values()), cotangents)
    arrays = {key: as_numpy(x) for key, x in tensors.items()} | {"segment_ids": SEGMENT_IDS}
    definition = getattr(q7x2_jax.reference, name)
    wanted, exact = exact_with_gradients(definition, arrays, cotangents, output_final_state=True)
    for got, right in zip((*results, *found), (*wanted, *map(exact.get, tensors)), strict=True):
        assert_close(got, right, 1e-4)


def test_bad_calls_are_refused():
    ids, tensors = torch.tensor(SEGMENT_IDS), inputs("causal_conv1d", "cpu")
    layer = torch_bridge.nn.GatedDeltaNet(24, **SIZES)
    pool, slots = layer.init_cache(2), torch.arange(2)
    with pytest.raises(ValueError, match="segment_ids and state_indices cannot both"):
        layer(tensors["x"], segment_ids=ids, cache=pool, state_indices=slots)
    with pytest.raises(TypeError, match="segment_ids must have an integer dtype"):
        layer(tensors["x"], segment_ids=ids != 0)
    with pytest.raises(ValueError, match=r"segment_ids must have shape \[B=2, T=84\]"):
        layer(tensors["x"], segment_ids=ids[:1])
