"""What the torch front end charges, and that it leaves the model alone."""

from functools import partial

import pytest
import torch
import transformers
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import torch_bridge
from tests.support.devices import names, timeline, write_profile
from tests.support.samples import sample_ids, samples, tensors_of
from tests.support.tensorcast import tensorcast_samples
from torch_bridge import estimate

ops = torch.ops.q7x2
begin, end = ops._internal_mark_region_begin, ops._internal_mark_region_end
copy, bind, record = ops._internal_copy_region, ops._internal_wait_and_bind, ops._internal_record


def meta(*shape, dtype=torch.bfloat16, grad=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad)


def with_backward(fn):
    def both(*args, **kwargs):
        outputs = [x for x in tensors_of(fn(*args, **kwargs)) if x.requires_grad]
        inputs = [x for x in tensors_of((args, kwargs)) if x.requires_grad]
        if inputs:
            torch.autograd.grad(outputs, inputs, [torch.empty_like(x) for x in outputs])

    return both


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("where", ["meta", "cpu"])
def test_three_beside_five_and_then_two_total_seven(tmp_path, mode, where):
    def fn(a, b, c):
        a, b = bind(a, 1, []).view(-1, 10).sin(), bind(b, 2, []).cos()
        return bind(c, 0, [record(a, 1), record(b, 2)]).tanh()

    with mode():
        tensors = [torch.ones(1000 * us, device=where) for us in (3, 5, 2)]
        report = estimate(fn, *tensors, device=write_profile(tmp_path))
    assert timeline(report) == [("sin", 1, 0, 3), ("cos", 2, 0, 5), ("tanh", 0, 5, 2)]
    assert report.total_us == 7


def test_an_op_waits_for_a_write_through_another_view(tmp_path):
    def fn(x):
        early = x[1000:]
        bind(x, 1, []).neg_()
        return early.sin()

    report = estimate(fn, torch.ones(2000), device=write_profile(tmp_path))
    assert timeline(report) == [("neg", 1, 0, 2), ("sin", 0, 2, 1)]


def layer(x, w):
    side = bind(x, 1, []) @ w
    return x + (x @ w).tanh() * bind(side, 0, [record(side, 1)])


def copied(x, w):
    x = end(layer(begin(x, 0), w), 0)
    for _ in range(39):
        x = copy(x, 0)
    return bind(x, 2, []).neg()


def test_one_layer_and_39_copies_cost_what_40_layers_do():
    def whole(x, w):
        for _ in range(40):
            x = layer(x, w)
        return bind(x, 2, []).neg()

    tensors = meta(64, 256), meta(256, 256, grad=True)
    assert estimate(copied, *tensors).events == estimate(whole, *tensors).events
    assert len(estimate(copied, *tensors).events) == 201


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: begin(begin(x, 0), 1), "cannot be nested"),
        (lambda x: begin(end(begin(x, 0), 0), 0), "reuses an id"),
        (lambda x: end(x, 0), "has no mark_region_begin"),
        (lambda x: begin(x, 0), "has no mark_region_end"),
        (lambda x: end(copy(begin(x, 0), 0), 0), "comes before"),
        (lambda x: copied(x, x).sum().backward(), "under a gradient"),
        (lambda x: x[x > 0], "needs a tensor's values"),
        (lambda x: x.sum().item(), "needs a tensor's values"),
    ],
)
def test_misuse_raises(fn, message):
    with pytest.raises(ValueError, match=message):
        estimate(fn, meta(4, 4, grad=True))


def test_a_backward_pass_runs_on_stream_0_even_from_a_checkpoint():
    def block(x, w):
        return end(layer(begin(x, 0), w), 0)

    def step(x, w):
        checkpoint(block, x, w, use_reentrant=False).sum().backward()

    report = estimate(step, meta(4, 4), meta(4, 4, grad=True))
    assert [x.stream for x in report.events if x.name == "matmul"] == [1, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(("name", "index"), sample_ids())
def test_each_op_is_one_event_and_so_is_its_backward(name, index):
    args, kwargs = samples("cpu")[name][index]
    report = estimate(with_backward(getattr(ops, name)), *args, kwargs=kwargs)
    renamed = {"_causal_conv1d_split": "causal_conv1d", "_gdn_gates": "fused_gdn_gating"}
    event = (renamed | {"_rule_summary": "chunk_gated_delta_rule"}).get(name, name.lstrip("_"))
    has_gradient = any(x.requires_grad for x in tensors_of((args, kwargs)))
    assert names(report) == [event, f"{event}_backward"][: 1 + has_gradient]
    assert not report.unknown
    assert all(x.bytes > 0 for x in report.events)


@pytest.mark.parametrize("name", [x for x in tensorcast_samples("cpu") if x.startswith("linear")])
def test_each_tensorcast_op_is_one_event(name):
    for args, kwargs in tensorcast_samples("cpu")[name]:
        assert names(estimate(getattr(ops, name), *args, kwargs=kwargs)) == [name]


@pytest.mark.parametrize(("form", "options"), [("chunk", [64]), ("recurrent", [])])
def test_each_pass_adds_the_bytes_of_a_float32_state(form, options):
    op = getattr(ops, f"linear_attn_{form}_gated_delta_rule")
    tokens = meta(2, 5, 4, 16), meta(2, 5, 4, 16), meta(2, 5, 4, 32), meta(2, 5, 4), meta(2, 5, 4)
    none, five = (estimate(op, *tokens, *options, *passes) for passes in ((0, 0), (2, 3)))
    assert five.bytes - none.bytes == 5 * (2 * 4 * 16 * 32 * 4)
    assert five.flops == none.flops


@pytest.mark.parametrize(("causal", "scores"), [(False, 64 * 64), (True, 64 * 65 // 2)])
@pytest.mark.parametrize("reentrant", [False, True])
def test_attention_is_one_event_in_each_pass(causal, scores, reentrant):
    def attend(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)

    def step(*qkv):
        out = checkpoint(attend, *qkv, use_reentrant=reentrant)
        out.backward(torch.empty_like(out))

    report = estimate(step, *(meta(2, heads, 64, 32, grad=True) for heads in (8, 2, 2)))
    assert names(report) == ["attention", "attention", "attention_backward"]
    assert report.events[0].flops == 2 * 8 * scores * 4 * 32 == report.events[2].flops / 2.5
    assert report.events[0].bytes == 2 * 2 * 32 * 64 * (2 * 8 + 2 * 2)


def test_attention_inside_torchs_own_module():
    module, x = torch.nn.MultiheadAttention(32, 4, device="meta"), meta(9, 2, 32, dtype=None)
    assert "attention" in names(estimate(module, x, x, x, kwargs={"need_weights": False}))


def test_convolution_and_its_gradients():
    conv = with_backward(lambda x, w: functional.conv2d(x, w, stride=2))
    report = estimate(conv, meta(2, 3, 16, 16, grad=True), meta(5, 3, 2, 2, grad=True))
    assert [x.flops for x in report.events] == [2 * 640 * 12, 4 * 640 * 12]


def test_grouped_matmul_reads_the_groups_that_it_has_rows_for():
    tensors = meta(3, 64), meta(128, 32, 64).mT, meta(128, dtype=torch.int32)
    report = estimate(torch._grouped_mm, *tensors)
    assert (report.flops, report.bytes) == (2 * 3 * 64 * 32, 2 * (3 * 96 + 3 * 64 * 32) + 512)


def test_views_lookups_and_updates_touch_only_their_own_bytes():
    table, ids = meta(50_000, 64), meta(4, dtype=torch.int64)
    assert not estimate(lambda x: x.T[1:].unsqueeze(0).chunk(2, 1), table).events
    assert estimate(functional.embedding, ids, table).bytes == 2 * 4 * 64 * 2 + 32
    assert estimate(lambda t, x: t[3].copy_(x), table, meta(64)).bytes == 2 * 64 * 2
    assert estimate(lambda x: x.expand(10, 64).neg(), meta(64)).bytes == 2 * (64 + 640)


def test_an_unknown_op_is_charged_its_bytes_and_named():
    report = estimate(torch.sort, meta(1000))
    assert (report.unknown, report.flops, report.bytes) == (("sort",), 0, 1000 * (2 + 2 + 8))


def test_real_tensors_keep_their_values_and_gradients():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    model[0].bias.grad = held = torch.ones(4)
    x, before = (
        torch.ones(3, 4, requires_grad=True),
        [x.clone() for x in model.state_dict().values()],
    )

    def step(x):
        model(x).sum().backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
        model[0].weight.data.mul_(2)

    assert names(estimate(step, x)).count("matmul") == 3
    assert all(map(torch.equal, model.state_dict().values(), before))
    assert (x.grad, model[0].weight.grad) == (None, None)
    assert model[0].bias.grad is held
    assert held.tolist() == [1] * 4


@pytest.mark.parametrize("kind", [torch.optim.AdamW, partial(torch.optim.SGD, momentum=0.9)])
def test_an_optimizer_that_kept_tensors_of_an_estimate_raises(kind):
    layer = torch.nn.Linear(4, 4)
    optimizer = kind(layer.parameters())

    def step(x):
        layer(x).sum().backward()
        optimizer.step()

    estimate(step, torch.ones(2, 4))
    with pytest.raises(RuntimeError, match=r"made during torch_bridge\.estimate"):
        step(torch.ones(2, 4))


def test_a_transformers_model_on_meta_tensors_with_a_mask():
    sizes = {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 2}
    config = transformers.Qwen3Config(num_attention_heads=64, num_key_value_heads=8, **sizes)
    with torch.device("meta"):
        model = transformers.Qwen3ForCausalLM(config).bfloat16()
    ids = meta(1, 512, dtype=torch.int64)
    report = estimate(model, ids, kwargs={"attention_mask": ids})
    weights = sum(x.weight.numel() for x in model.modules() if isinstance(x, torch.nn.Linear))
    products = sum(x.flops for x in report.events if x.name == "matmul")
    assert products == pytest.approx(2 * 512 * weights, rel=1e-6)
    assert names(report).count("attention") == 2
    assert not report.unknown


def test_a_layer_with_a_mask_and_a_cache():
    sizes = {"num_k_heads": 2, "num_v_heads": 4, "head_k_dim": 16, "head_v_dim": 16}
    module = torch_bridge.nn.GatedDeltaNet(32, **sizes, device="meta")
    kwargs = {"attention_mask": meta(2, 1, dtype=torch.bool), "cache": module.init_cache(2)}
    report = estimate(module, meta(2, 1, 32, dtype=None), kwargs=kwargs)
    assert names(report).count("recurrent_gated_delta_rule") == 1
    assert not report.unknown
