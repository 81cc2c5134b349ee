"""What the JAX front end charges for each kind of op."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import q7x2_jax
from q7x2_jax._core.cost.work import Use
from q7x2_jax._core.declaration import DECLARATIONS
from q7x2_jax.cost import estimate
from tests.support.devices import names, write_profile


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def only(report):
    (event,) = report.events
    return event


def gradient(fn, count):
    """The forward and the backward pass, with the result as its own cotangent."""

    def both(*args):
        out, pull_back = jax.vjp(lambda *xs: fn(*xs, *args[count:]), *args[:count])
        return pull_back(out)

    return both


def test_time_is_a_launch_and_the_larger_of_arithmetic_and_memory(tmp_path):
    device = write_profile(tmp_path, launch_us=3, tflops={"bfloat16": 1, "float32": 1})
    wide = only(estimate(jnp.matmul, array(1000, 1000), array(1000, 1000), device=device))
    thin = only(estimate(jnp.matmul, array(1, 1000), array(1000, 1000), device=device))
    assert (wide.flops, wide.bytes, wide.duration_us) == (2e9, 6e6, 3 + 2000)
    assert (thin.flops, thin.bytes, thin.duration_us) == (2e6, 2_004_000, 3 + 250.5)


@pytest.mark.parametrize(("precision", "us"), [(None, 200), ("highest", 2000)])
def test_float32_products_follow_their_precision(tmp_path, precision, us):
    rates = {"bfloat16": 100, "tf32": 10, "float32": 1}
    device = write_profile(tmp_path, memory_gb_per_s=1e6, tflops=rates)
    x = array(1000, 1000, dtype=jnp.float32)
    assert estimate(partial(jnp.dot, precision=precision), x, x, device=device).total_us == us


def test_views_are_free_and_pass_on_only_the_bytes_behind_them():
    assert not estimate(lambda x: jnp.split(x.T.reshape(4, 8, 2)[1], 2), array(8, 8)).events
    report = estimate(lambda x: -jnp.broadcast_to(x[:2], (10, 2, 8)), array(8, 8))
    assert only(report).bytes == 2 * (16 + 160)


def test_a_norm_is_one_kernel_that_reads_and_writes_once():
    def norm(x, w):
        wide = x.astype(jnp.float32)
        return (wide * lax.rsqrt((wide**2).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype) * w

    assert only(estimate(norm, array(100, 64), array(64))).bytes == 2 * (2 * 6400 + 64)


def test_a_result_that_two_kernels_read_is_stored():
    def fn(x, y):
        total = x + y
        return jnp.sin(total) @ x, jnp.cos(total) @ y

    report = estimate(fn, array(8, 8), array(8, 8))
    assert names(report) == ["add", "sin", "matmul", "cos", "matmul"]


def test_unused_ops_cost_nothing():
    assert names(estimate(lambda x: (x @ x, -x)[1], array(8, 8))) == ["neg"]


def test_a_lookup_and_an_update_touch_only_their_rows():
    table, ids = array(50_000, 64), array(4, dtype=jnp.int32)
    assert estimate(lambda t, i: t[i], table, ids).bytes == 2 * 4 * 64 * 2 + 16
    write = lambda t, x: lax.dynamic_update_slice(t, x, (3, 0))  # noqa: E731
    assert estimate(write, table, array(1, 64)).bytes == 2 * 64 * 2


def test_convolution_and_its_gradients():
    conv = partial(lax.conv, window_strides=(2, 2), padding="VALID")
    report = estimate(gradient(conv, 2), array(2, 3, 16, 16), array(5, 3, 2, 2))
    assert [x.flops for x in report.events if x.name == "convolution"] == [2 * 640 * 12] * 3


@pytest.mark.parametrize("implementation", [None, "cudnn"])
@pytest.mark.parametrize(
    ("queries", "keys", "options", "scores"),
    [
        (64, 64, {}, 64 * 64),
        (64, 64, {"is_causal": True}, 64 * 65 // 2),
        (1, 500, {}, 500),
        (4, 500, {"is_causal": True}, 1 + 2 + 3 + 4),
        (64, 64, {"local_window_size": (1, 0)}, 127),
    ],
)
def test_attention_is_one_event(queries, keys, options, scores, implementation):
    attend = partial(jax.nn.dot_product_attention, implementation=implementation, **options)
    arrays = array(2, queries, 8, 32), array(2, keys, 2, 32), array(2, keys, 2, 32)
    forward, backward = estimate(gradient(attend, 3), *arrays).events
    assert (forward.name, backward.name) == ("attention", "attention_backward")
    assert forward.flops == 2 * 8 * scores * 4 * 32 == backward.flops / 2.5
    assert forward.bytes == 2 * 2 * 32 * (2 * 8 * queries + 2 * 2 * keys)


def test_attention_under_vmap_with_a_mask():
    attend = lambda q, k, mask: jax.nn.dot_product_attention(q, k, k, mask=mask)  # noqa: E731
    mapped = jax.vmap(attend, (0, None, None))
    event = only(estimate(mapped, array(3, 16, 2, 8), array(16, 2, 8), array(16, 16, dtype=bool)))
    assert (event.flops, event.bytes) == (3 * 2 * 256 * 32, (3 + 3 + 2) * 512 + 256)


def test_an_estimate_and_a_run_do_not_share_traces():
    x = jnp.arange(8.0).reshape(1, 2, 1, 4)
    first, second = (jax.jit(lambda x: jax.nn.dot_product_attention(x, x, x)) for _ in "12")
    wanted = first(x)
    assert names(estimate(first, x)) == names(estimate(second, x)) == ["attention"]
    assert (second(x) == wanted).all()


@pytest.mark.parametrize(("rows", "groups_read"), [(3, 3), (4096, 128)])
def test_ragged_dot_reads_the_groups_that_it_has_rows_for(rows, groups_read):
    arrays = array(rows, 64), array(128, 64, 32), array(128, dtype=jnp.int32)
    report = estimate(gradient(lax.ragged_dot, 2), *arrays)
    assert [x.flops for x in report.events] == [2 * rows * 64 * 32] * 3
    assert report.events[0].bytes == 2 * (rows * 96 + groups_read * 64 * 32) + 512


def test_an_unknown_op_is_charged_its_bytes_and_named():
    report = estimate(jnp.sort, array(1000))
    assert (report.unknown, report.flops, report.bytes) == (("sort",), 0, 4000)
    assert "only their bytes: sort" in report.table()


def rule(q, k, v, g):
    return q7x2_jax.chunk_gated_delta_rule(q, k, v, g=g, beta=g)[0]


RULE = array(2, 256, 2, 128), array(2, 256, 2, 128), array(2, 256, 4, 128), array(2, 256, 4)
TOKENS, INDICES = array(2, 256, 64), array(2, dtype=jnp.int32)
OWN_OPS = {
    "chunk_gated_delta_rule": (rule, 3, RULE),
    "recurrent_gated_delta_rule": (
        lambda q, k, v, g: q7x2_jax.recurrent_gated_delta_rule(q, k, v, g=g, beta=g)[0],
        3,
        RULE,
    ),
    "causal_conv1d": (lambda *xs: q7x2_jax.causal_conv1d(*xs)[0], 2, (TOKENS, array(64, 4))),
    "causal_conv1d_update": (
        q7x2_jax.causal_conv1d_update,
        3,
        (TOKENS, array(2, 3, 64), array(64, 4)),
    ),
    "fused_gdn_gating": (
        lambda q, k, b, p: q7x2_jax.fused_gdn_gating(q, k, b=b, a=b, a_log=p, dt_bias=p),
        2,
        (*RULE[:2], RULE[3], array(4)),
    ),
    "gated_rmsnorm": (q7x2_jax.gated_rmsnorm, 3, (TOKENS, TOKENS, array(64))),
    "apply_padding_mask": (q7x2_jax.apply_padding_mask, 1, (TOKENS, array(2, 256, dtype=bool))),
    "split_qkv_rmsnorm_rope": (
        partial(q7x2_jax.split_qkv_rmsnorm_rope, num_q_heads=2, num_kv_heads=1),
        1,
        (TOKENS, array(512, 16), array(256, dtype=jnp.int32)),
    ),
    "parametric_attention": (q7x2_jax.parametric_attention, 2, (array(9, 8), array(8), INDICES)),
    "parametric_attention_pool": (
        q7x2_jax.parametric_attention_pool,
        2,
        (array(9, 8), array(8), INDICES),
    ),
}


@pytest.mark.parametrize("name", OWN_OPS)
def test_each_op_is_one_event_and_so_is_its_backward(name):
    fn, count, arrays = OWN_OPS[name]
    report = estimate(gradient(fn, count), *arrays)
    assert names(report) == [name, f"{name}_backward"]
    assert not report.unknown
    forward, backward = (event.bytes for event in report.events)
    # The mask's backward pass is the same op on the cotangent.
    assert (0 < forward == backward) if name == "apply_padding_mask" else (0 < forward < backward)


def test_a_pool_and_a_rope_cache_cost_only_the_rows_in_use():
    def step(x, g, pool, slots):
        options = {"g": g, "beta": g, "initial_state": pool, "state_indices": slots}
        return q7x2_jax.recurrent_gated_delta_rule(x, x, x, **options)

    def conv(x, pool, weight, slots):
        return q7x2_jax.causal_conv1d_update(x, pool, weight, state_indices=slots)

    def moved(rows):
        rope, _, (qkv, _, positions) = OWN_OPS["split_qkv_rmsnorm_rope"]
        return [
            estimate(step, array(2, 1, 4, 8), array(2, 1, 4), array(rows, 4, 8, 8), INDICES).bytes,
            estimate(conv, array(2, 1, 8), array(rows, 3, 8), array(8, 4), INDICES).bytes,
            estimate(rope, qkv, array(256 * rows, 16), positions).bytes,
        ]

    assert moved(2) == moved(1000)
    assert moved(2)[0] == 2 * (4 * 64 + 2 * 8 + 2 * 512) + 8


@pytest.mark.parametrize("precision", ["tf32", "tf32x3", "float32"])
def test_patch_embed_is_a_product_on_the_unit_of_its_precision(precision):
    f32 = partial(array, dtype=jnp.dtype("float32"))
    x, weight, out = f32(2, 3, 32, 32), f32(64, 3, 16, 16), f32(2, 4, 64)
    use = Use({"x": x, "weight": weight, "bias": None}, [], [out], {"precision": precision})
    work = DECLARATIONS["patch_embed"].cost(use)
    assert (work.flops, work.unit) == (2 * 8 * 64 * 768, precision)
    back = use._replace(cotangents=[out], results=[x, weight])
    assert DECLARATIONS["patch_embed"].cost(back).flops == 2 * work.flops


def test_through_jit_scan_checkpoint_and_grad():
    def model(v, q, k, g):
        layer = jax.checkpoint(lambda v: jnp.tanh(rule(q, k, v, g)))
        return lax.scan(lambda v, _: (layer(v), None), v, length=5)[0]

    found = names(estimate(jax.jit(gradient(model, 1)), RULE[2], *RULE[:2], RULE[3]))
    assert found.count("chunk_gated_delta_rule") == 10
    assert found.count("chunk_gated_delta_rule_backward") == 5


@pytest.mark.parametrize("length", [0, 1, 7, 100_000])
def test_a_scan_costs_its_turns(length):
    def model(x, weights, bias):
        return lax.scan(lambda x, w: (x @ w, x + bias), x, weights)

    turn = estimate(lambda x, w, b: (x @ w, x + b), array(4, 8), array(8, 8), array(8))
    report = estimate(model, array(4, 8), array(length, 8, 8), array(8))
    assert report.total_us == pytest.approx(length * turn.total_us)
    assert (report.flops, report.bytes) == (length * turn.flops, length * turn.bytes)
    assert len(report.events) <= 14


def test_control_flow_that_depends_on_data_is_noted():
    x = array(8, 8)
    branch = estimate(lambda p, x: lax.cond(p, lambda: x @ x @ x, lambda: -x), jnp.array(True), x)
    assert names(branch).count("matmul") == 2
    assert "costliest branch" in branch.table()
    loop = estimate(lambda x: lax.while_loop(lambda x: x[0, 0] < 9, lambda x: x @ x, x), x)
    assert names(loop) == ["matmul"]
    assert "one turn" in loop.table()


def test_arguments_may_be_trees_keywords_and_plain_values():
    def fn(tree, times, *, weight, mode):
        x = tree["x"]
        for _ in range(times if mode == "all" else 1):
            x = x @ weight
        return x, "done"

    kwargs = {"weight": array(8, 8), "mode": "all"}
    assert (
        names(estimate(fn, {"x": jnp.ones((2, 8), jnp.bfloat16)}, 3, kwargs=kwargs))
        == ["matmul"] * 3
    )
