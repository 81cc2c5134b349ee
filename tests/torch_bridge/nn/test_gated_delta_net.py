"""The torch layer, against transformers' and against itself."""

import copy
import math

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import assert_close
from tests.support.models import (
    BATCH,
    HIDDEN,
    LENGTH,
    OUTPUTS,
    SIZES,
    assert_same_gradients,
    gradients,
    hidden,
    linear_layers,
    ops_called,
    small_model,
    weighted_sum,
    without_tf32,
)
from torch_bridge.nn import GatedDeltaNet, GatedDeltaNetCache

BOUNDS = [0, 41, 68, LENGTH]


@pytest.fixture(autouse=True)
def float32_accuracy():
    with without_tf32():
        yield


def layers(device="cpu", **options):
    """Our layer, and transformers' with the same parameters."""
    theirs = linear_layers(small_model("qwen3_5", device))[0]
    ours = GatedDeltaNet(HIDDEN, **SIZES, device=device, **options)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def between(starts, ends, device="cpu", length=LENGTH):
    positions = torch.arange(length)
    starts, ends = (torch.tensor(x)[:, None] for x in (starts, ends))
    return ((starts <= positions) & (positions < ends)).to(device)


def all_gradients(layer, x, y):
    return gradients(layer, weighted_sum(y), x=x)


def test_equals_transformers_layer(implementation, device):
    ours, theirs = layers(device, implementation=implementation)
    x = hidden(device).requires_grad_()
    (got, cache), wanted = ours(x), theirs(x)
    assert cache is None
    assert_close(got, wanted, OUTPUTS)
    found = all_gradients(ours, x, got)
    assert len(found) == 10
    assert_same_gradients(found, all_gradients(theirs, x, wanted))


@torch.no_grad()
def test_options_equal_olmos_layer(device):
    theirs = linear_layers(small_model("olmo_hybrid", device))[0]
    theirs.o_norm.activation, theirs.o_norm.variance_epsilon = "sigmoid", 1e-2
    weights = theirs.state_dict()
    weights["in_proj_qkv.weight"] = torch.cat([weights.pop(f"{x}_proj.weight") for x in "qkv"])
    names = {"g_proj": "in_proj_z", "b_proj": "in_proj_b", "a_proj": "in_proj_a"}
    for old, new in (names | {"o_norm": "norm", "o_proj": "out_proj"}).items():
        weights[f"{new}.weight"] = weights.pop(f"{old}.weight")
    ours = GatedDeltaNet(
        HIDDEN, **SIZES, eps=1e-2, gate_activation="sigmoid", allow_neg_eigval=True, device=device
    )
    ours.load_state_dict(weights)
    assert_close(ours(hidden(device))[0], theirs(hidden(device)), OUTPUTS)


@torch.no_grad()
def test_prefill_in_pieces_and_decoding_equal_one_pass(device):
    pieces = [1, 1, 0, LENGTH, 2, LENGTH, 1]
    (ours, theirs), x = layers(device), hidden(device, length=sum(pieces))
    cache, outputs = ours.init_cache(BATCH), []
    for piece in x.split(pieces, dim=1):
        given, before = cache, copy.deepcopy(cache)
        y, cache = ours(piece, cache=given)
        outputs.append(y)
        assert all(map(torch.equal, given, before))
    assert isinstance(cache, GatedDeltaNetCache)
    for got, wanted in zip(outputs, theirs(x).split(pieces, dim=1), strict=True):
        assert_close(got, wanted, OUTPUTS)


@pytest.mark.parametrize("name", GatedDeltaNetCache._fields)
@torch.no_grad()
def test_a_lost_state_would_be_seen(name, device):
    (ours, theirs), x = layers(device), hidden(device, length=LENGTH + 1)
    _, cache = ours(x[:, :-1], cache=ours.init_cache(BATCH))
    getattr(cache, name).zero_()
    with pytest.raises(AssertionError, match="error"):
        assert_close(ours(x[:, -1:], cache=cache)[0], theirs(x)[:, -1:], 100 * OUTPUTS)


@torch.no_grad()
def test_masked_tokens_give_0_and_leave_the_cache_as_the_real_ones_would(device):
    ours, theirs = layers(device)
    # Padding on the left, on the right and on both sides; rows without a token; a step.
    masks = [
        between([23, 0], [LENGTH, 50], device),
        between([0, 9], [0, 11], device),
        between([0, 0], [1, 0], device, length=1),
        between([0, 0], [1, 1], device, length=1),
    ]
    whole, cache, outputs = torch.cat(masks, dim=1), ours.init_cache(BATCH), []
    x = hidden(device, length=whole.shape[1]).masked_fill(~whole[..., None], math.nan)
    for count, piece in enumerate(x.split([mask.shape[1] for mask in masks], dim=1), start=1):
        so_far = torch.cat(masks[:count], dim=1).long()
        y, cache = ours(piece, attention_mask=so_far[:, None, None], cache=cache)
        outputs.append(y)
    y = torch.cat(outputs, dim=1)
    assert not y[~whole].any()
    for row, real in enumerate(whole):
        wanted = theirs(x[row, real][None])[0]
        assert_close(y[row, real], wanted, OUTPUTS)
        assert_close(y[row, -1], wanted[-1], OUTPUTS)


def test_gradients_of_a_padded_batch_are_those_of_its_rows(device):
    (ours, theirs), mask = layers(device), between([23, 0], [LENGTH, 50], device)
    x = hidden(device).masked_fill(~mask[..., None], math.nan).requires_grad_()
    got = ours(x, attention_mask=mask)[0][mask]
    wanted = torch.cat([theirs(row[real][None])[0] for row, real in zip(x, mask, strict=True)])
    assert_same_gradients(all_gradients(ours, x, got), all_gradients(theirs, x, wanted))


def test_packed_equals_separate(device):
    (ours, theirs), bounds = layers(device), [3, 41, 41, 68]
    real = between(bounds[:1], bounds[-1:], device)
    x = hidden(device, batch=1).masked_fill(~real[..., None], math.nan).requires_grad_()
    got, _ = ours(x, cu_seqlens=torch.tensor(bounds, device=device))
    wanted = functional.pad(torch.cat([theirs(x[:, 3:41]), theirs(x[:, 41:68])], 1), (0, 0, 3, 2))
    assert not got[~real].any()
    assert_close(got, wanted, OUTPUTS)
    assert_same_gradients(all_gradients(ours, x, got), all_gradients(theirs, x, wanted))


@torch.no_grad()
def test_a_packed_cache_has_a_row_for_each_sequence(device):
    (ours, theirs), x, following = layers(device), hidden(device, 1), hidden(device, 3, 1)
    offsets = torch.tensor(BOUNDS, device=device)
    _, cache = ours(x, cu_seqlens=offsets, cache=ours.init_cache(3))
    got, _ = ours(following, cache=cache)
    for row, document in enumerate(x.tensor_split(BOUNDS[1:-1], dim=1)):
        wanted = theirs(torch.cat([document, following[row][None]], dim=1))
        assert_close(got[row], wanted[0, -1:], OUTPUTS)


def test_autocast_keeps_float32_parameters(device):
    (ours, theirs), x = layers(device), hidden(device)
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        (got, cache), rounded = ours(x, cache=ours.init_cache(BATCH)), theirs(x)
    assert (got.dtype, cache.recurrent.dtype) == (torch.bfloat16, torch.float32)
    assert (got - theirs(x)).norm() <= 1.25 * (rounded - theirs(x)).norm()


def test_initial_gates_remember():
    torch.manual_seed(0)
    layer = GatedDeltaNet(1, num_k_heads=1, num_v_heads=4096, head_k_dim=1, head_v_dim=1)
    rate, step = layer.A_log.exp(), functional.softplus(layer.dt_bias).log10()
    for values, low, high in ((rate, 0.01, 16), (step, -3, -1)):
        evenly = torch.linspace(low, high, len(values))
        assert (values.sort().values - evenly).abs().max() < 0.03 * (high - low)
        assert low - 1e-4 <= values.min() and values.max() <= high + 1e-4


def test_device_and_dtype():
    layer = GatedDeltaNet(HIDDEN, **SIZES, conv_kernel_size=3, device="meta", dtype=torch.bfloat16)
    assert {(x.device.type, x.dtype) for x in layer.parameters()} == {("meta", torch.bfloat16)}
    empty = layer.init_cache(5)
    y, cache = layer(hidden("meta", 5).bfloat16(), cache=empty)
    assert (y.shape, y.dtype) == ((5, LENGTH, HIDDEN), torch.bfloat16)
    for each in (empty, cache):
        assert [(x.shape, x.dtype, x.is_meta) for x in each] == [
            ((5, 2, 96), torch.bfloat16, True),
            ((5, 4, 16, 8), torch.float32, True),
        ]


@pytest.mark.parametrize("name", ["xla", "triton", "mosaic"])
@pytest.mark.parametrize(
    ("length", "form"), [(LENGTH, "chunk"), (1, "recurrent"), (4, "recurrent")]
)
def test_the_implementation_goes_to_each_op_that_has_it(name, length, form):
    layer = GatedDeltaNet(HIDDEN, **SIZES, implementation=name, device="meta")
    with ops_called() as calls:
        layer(hidden("meta", length=length), attention_mask=torch.ones(BATCH, length).to("meta"))
    ops = f"causal_conv1d_split gdn_gates {form}_gated_delta_rule gated_rmsnorm"
    assert [(op, options.get("implementation")) for op, _, options in calls] == [
        (op, name if name != "mosaic" or op.startswith("chunk") else None) for op in ops.split()
    ]


@pytest.mark.parametrize("length", [LENGTH, 1])
def test_nothing_but_products_and_q7x2s_ops_writes_memory(length):
    layer = GatedDeltaNet(HIDDEN, **SIZES, device="meta")
    x, cache, writers = hidden("meta", length=length), layer.init_cache(BATCH), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "q7x2":
                assert all(x.is_contiguous() for x in args if isinstance(x, torch.Tensor)), op
            if not op.is_view and "view" not in op.name():
                writers.append(op.namespace if op.namespace == "q7x2" else op.name())
            return op(*args, **(kwargs or {}))

    with Watch():
        layer(x, cache=cache)
    assert sorted(writers) == ["aten::mm"] * 5 + ["q7x2"] * 4


def test_a_training_step_compiles_to_one_graph(device):
    (ours, _), x, mask = layers(device), hidden(device), between([23, 0], [LENGTH, 50], device)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    got, wanted = (layer(x, attention_mask=mask)[0] for layer in (compiled, ours))
    assert_close(got, wanted, OUTPUTS)
    assert_same_gradients(gradients(ours, weighted_sum(got)), gradients(ours, weighted_sum(wanted)))


def decoder(device):
    """A step that updates a cache after a prompt, the tokens to follow, and their outputs."""
    (ours, theirs), x = layers(device), hidden(device, length=LENGTH + 5)
    _, cache = ours(x[:, :LENGTH], cache=ours.init_cache(BATCH))
    mask = torch.ones(BATCH, 1, dtype=torch.bool, device=device)
    for state in cache:
        torch._dynamo.mark_static_address(state)

    def step(token):
        y, new = ours(token, attention_mask=mask, cache=cache)
        for state, value in zip(cache, new, strict=True):
            state.copy_(value)
        return y

    steps = [token.contiguous() for token in x[:, LENGTH:].split(1, dim=1)]
    return step, steps, theirs(x)[:, LENGTH:]


@torch.no_grad()
def test_a_decode_step_compiles_to_one_graph(device):
    step, steps, wanted = decoder(device)
    step = torch.compile(step, fullgraph=True)
    assert_close(torch.cat([step(token) for token in steps], dim=1), wanted, OUTPUTS)


@pytest.mark.gpu
@torch.no_grad()
def test_a_decode_step_under_reduce_overhead():
    step, steps, wanted = decoder("cuda")
    torch._dynamo.reset()
    counters = torch._dynamo.utils.counters["inductor"]
    skips = counters["cudagraph_skips"]
    step = torch.compile(step, fullgraph=True, mode="reduce-overhead")
    assert_close(torch.cat([step(token).clone() for token in steps], dim=1), wanted, OUTPUTS)
    assert counters["cudagraph_skips"] == skips


@pytest.mark.gpu
@torch.no_grad()
def test_a_decode_step_replays_in_a_cuda_graph():
    step, (token, *steps), wanted = decoder("cuda")
    got, graph = [step(token)], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = step(token)
    for following in steps:
        token.copy_(following)
        graph.replay()
        got.append(y.clone())
    assert_close(torch.cat(got, dim=1), wanted, OUTPUTS)


@pytest.mark.gpu
def test_a_training_step_never_waits_for_the_gpu():
    (ours, _), x = layers("cuda"), hidden("cuda")
    offsets = torch.tensor([[0, 9, 60], [4, 4, LENGTH]], device="cuda")
    calls = [{"attention_mask": between([23, 0], [LENGTH, 50], "cuda")}, {"cu_seqlens": offsets}]

    def train():
        return [gradients(ours, ours(x, **options)[0].sum()) for options in calls]

    wanted = train()  # Loading a kernel may wait.
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = train()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for pair in zip(got, wanted, strict=True):
        assert_same_gradients(*pair)


def test_holes_are_skipped_and_a_nan_cotangent_there_reaches_no_gradient(device):
    (ours, theirs), x = layers(device), hidden(device).requires_grad_()
    real = ~between([5, 30], [9, 34], device)
    got, wanted = ours(x, attention_mask=real)[0], theirs(x[real].view(BATCH, -1, HIDDEN))
    assert_close(got[real], wanted.flatten(0, 1), OUTPUTS)
    got, wanted = (y / y.norm(dim=2, keepdim=True) for y in (got, wanted))
    assert_same_gradients(
        all_gradients(ours, x, got[real]), all_gradients(theirs, x, wanted.flatten(0, 1))
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_v_heads": 3}, ValueError, "num_v_heads must be a multiple of num_k_heads=2, got 3"),
        ({"head_k_dim": 0}, ValueError, "head_k_dim must be at least 1, got 0"),
        ({"head_v_dim": 8.0}, TypeError, "head_v_dim must be an int, got 8.0"),
        ({"conv_kernel_size": 9}, ValueError, "conv_kernel_size must be from 2 to 8, got 9"),
        ({"eps": -1}, ValueError, "eps must not be negative"),
        ({"eps": 0}, ValueError, "eps must be above 0"),
        ({"gate_activation": "relu"}, ValueError, "gate_activation must be one of"),
        ({"implementation": "cuda"}, ValueError, "implementation must be one of"),
    ],
)
def test_bad_options_raise(options, error, message):
    with pytest.raises(error, match=message):
        GatedDeltaNet(HIDDEN, **(SIZES | options))


MASK = torch.ones(BATCH, LENGTH)
CACHE = GatedDeltaNetCache(torch.zeros(BATCH, 3, 96), torch.zeros(BATCH, 4, 16, 8))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (
            {"x": torch.ones(LENGTH, HIDDEN)},
            ValueError,
            r"x must have shape \[B, T, hidden_size=32",
        ),
        ({"attention_mask": MASK[:, 1:]}, ValueError, "S ≥ T=70, got"),
        ({"attention_mask": 2 * MASK}, ValueError, "only 0 and 1, got 2"),
        ({"attention_mask": 0 * MASK}, ValueError, "only float zeros"),
        ({"attention_mask": functional.pad(MASK, (0, 70))}, ValueError, "without a cache, .* 140"),
        ({"attention_mask": MASK.to("meta")}, ValueError, "on the tokens' device, cpu, got meta"),
        ({"attention_mask": MASK, "cu_seqlens": torch.tensor([0, 1])}, ValueError, "cannot both"),
        ({"cu_seqlens": torch.tensor([0, 1])}, ValueError, r"cu_seqlens must have shape \[B=2"),
        ({"cu_seqlens": torch.tensor([[9, 1]] * 2)}, ValueError, "must never decrease"),
        ({"cu_seqlens": [0, 1]}, TypeError, "cu_seqlens must be a tensor, got list"),
        ({"cache": {}}, TypeError, "cache must be a GatedDeltaNetCache, got dict"),
        (
            {"cache": CACHE, "cu_seqlens": torch.tensor([[0, 1, 2]] * 2)},
            ValueError,
            r"cache\.conv must have shape \[4, 3, 96\]",
        ),
    ],
)
def test_bad_calls_raise(arguments, error, message):
    with pytest.raises(error, match=message):
        GatedDeltaNet(HIDDEN, **SIZES)(**({"x": hidden()} | arguments))
