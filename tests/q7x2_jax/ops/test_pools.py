"""The rules and the convolutions on a server's pool, against each sequence run alone."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import q7x2_jax
from tests.support import assert_close, lower_for_cuda
from tests.support.pools import (
    DRAFT_FAULTS,
    DRAFTS,
    FAULTS,
    MIXED,
    RULES,
    SNAPSHOTS,
    changed,
    check_call,
    in_jax,
    tokens_and_pool,
    with_pool,
)

CHUNKED, RECURRENT = RULES
hopper = pytest.mark.hopper


def ways(*names):
    pairs = [(name, x) for name in names for x in ("reference", "xla", "triton")]
    return pytest.mark.parametrize(
        ("name", "way"),
        pairs + [pytest.param(CHUNKED, "mosaic", marks=hopper)] * (CHUNKED in names),
    )


for_prompts, for_steps = ways(CHUNKED, "causal_conv1d"), ways(RECURRENT, "causal_conv1d_update")


@cache
def caller(name, way, **options):
    if way == "reference":
        return in_jax(name, q7x2_jax.reference, **options)
    return in_jax(name, implementation=way, **options)


def check(name, way, indices, shape=(1, 290), *, narrow=False, turn=False, refused=(), **inputs):
    if way == "mosaic":
        inputs |= {"dtype": "bfloat16", "sizes": (128, 128)}
    tokens, weights, pool = tokens_and_pool(name, *shape, 10, **inputs)
    call = caller(name, way, **{"state_layout": "vk"} if turn else {})
    bound = 5e-3 if narrow or way == "mosaic" else 1e-4
    arrays = tokens, weights, pool.astype(jnp.bfloat16) if narrow else pool
    check_call(call, name, *arrays, indices, refused=refused, bound=bound, turn=turn)


@for_prompts
def test_prefill_and_decode_with_snapshots(name, way):
    check(name, way, SNAPSHOTS)
    check(name, way, changed(SNAPSHOTS, start_indices=(0, 6)))  # From its own snapshot's slot.


@ways(CHUNKED)
def test_snapshots_with_a_gate_for_each_channel(name, way):
    check(name, way, SNAPSHOTS, per_channel=True, turn=True)


@for_prompts
def test_faults_give_nan_and_write_nothing(name, way):
    for indices, refused, _ in FAULTS.values():
        check(name, way, indices, refused=refused)


@for_prompts
def test_a_row_with_bad_offsets_writes_nothing(name, way):
    sizes = {"dtype": "bfloat16", "sizes": (128, 128)} if way == "mosaic" else {}
    tokens, weights, pool = tokens_and_pool(name, 1, 290, 10, **sizes)
    indices = {key: np.int32(x) for key, x in changed(SNAPSHOTS, cu_seqlens=(2, 0)).items()}
    out, after = caller(name, way)(tokens | weights | with_pool(name, pool) | indices)
    assert np.isnan(np.float32(out)).all()
    assert np.array_equal(after, pool)


@for_prompts
def test_whole_rows_in_a_16_bit_pool(name, way):
    indices = {"state_indices": [3, -1, 0]}
    check(name, way, indices, (3, 70), narrow=True, turn=name in RULES)


@for_steps
def test_a_state_for_each_draft(name, way):
    check(name, way, DRAFTS, (1, 11), turn=name in RULES)
    for indices, refused, _ in DRAFT_FAULTS.values():
        check(name, way, indices, (1, 11), turn=name in RULES, refused=refused)


@for_steps
def test_drafts_in_whole_rows(name, way):
    indices = {"state_indices": [[-1, 2, -1], [-1, -1, -1], [4, 5, 6]], "start_indices": [2, 7, -1]}
    check(name, way, indices, (3, 2), narrow=True)


@for_steps
def test_packed_steps(name, way):
    indices = MIXED | {"cu_seqlens": [1, 2, 2, 3, 6, 8, 10]}
    check(name, way, indices, (1, 11))
    indices.pop("start_indices")
    check(name, way, indices, (1, 11))
    check(name, way, changed(indices, state_indices=(0, 4)), (1, 11), refused=[0, 4])


@pytest.mark.parametrize("way", ["triton", pytest.param("mosaic", marks=hopper)])
@pytest.mark.parametrize("at", [1024, 1408, 2112, 4160])
def test_a_long_prompt_that_is_cut_overwrites_the_slot_that_it_starts_from(way, at):
    indices = {
        "cu_seqlens": [0, 3, 4163, 4164],
        "state_indices": [1, 2, 3],
        "start_indices": [1, 0, 3],
        "snapshot_at": [0, at, 0],
        "snapshot_indices": [-1, 0, -1],
    }
    check(CHUNKED, way, indices, (1, 4170), turn=True)


@pytest.mark.parametrize("name", [CHUNKED, RECURRENT])
def test_the_values_first_without_a_pool(name, implementation):
    tokens, _, state = tokens_and_pool(name, 2, 70, 2)

    def run(state, layout):
        options = {"state_layout": layout, "implementation": implementation}
        results, pull_back = jax.vjp(
            lambda x: getattr(q7x2_jax, name)(
                **tokens, initial_state=x, output_final_state=True, **options
            ),
            state,
        )
        return *results, *pull_back(results)

    out, *states = run(state, "kv")
    for got, wanted in zip(run(state.mT, "vk"), (out, *(x.mT for x in states)), strict=True):
        assert_close(got, wanted, 1e-5)


@pytest.mark.parametrize(
    ("name", "faults"),
    [(CHUNKED, FAULTS), ("causal_conv1d", FAULTS), (RECURRENT, DRAFT_FAULTS)],
)
def test_faults_raise_on_the_host(name, faults):
    tokens, weights, pool = tokens_and_pool(name, 1, 290, 10)
    for indices, _, message in faults.values():
        indices = {key: np.int32(x) for key, x in indices.items()}
        with pytest.raises(ValueError, match=message):
            getattr(q7x2_jax, name)(**tokens, **weights, **with_pool(name, pool), **indices)


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        (CHUNKED, {"start_indices": [0]}, "start_indices is for a pool"),
        (CHUNKED, {"state_indices": [0], "snapshot_at": [64]}, "must be given together"),
        (CHUNKED, {"state_indices": [[0, 1]], "start_indices": [0]}, "needs the recurrent rule"),
        (RECURRENT, {"state_indices": [[0, 1]]}, "need start_indices"),
        (RECURRENT, {"state_indices": [[0]], "start_indices": [0]}, "got 1 for 2 tokens"),
        (RECURRENT, {"state_indices": [0], "start_indices": [0, 1]}, "start_indices must have"),
    ],
)
def test_arguments_that_do_not_go_together(name, given, message):
    tokens, _, pool = tokens_and_pool(name, 1, 2, 1 + ("state_indices" in given))
    with pytest.raises(ValueError, match=message):
        getattr(q7x2_jax, name)(
            **tokens, initial_state=pool, **{key: np.int32(x) for key, x in given.items()}
        )


def test_a_state_in_the_wrong_order_is_named():
    tokens, _, pool = tokens_and_pool(RECURRENT, 1, 2, 1)
    with pytest.raises(ValueError, match=r"\[sequences=1, Hv=2, V=8, K=16\], got \[1, 2, 16, 8\]"):
        q7x2_jax.recurrent_gated_delta_rule(**tokens, initial_state=pool, state_layout="vk")


def test_the_mosaic_kernels_lower_for_a_pool():
    tokens, _, pool = tokens_and_pool(CHUNKED, 1, 4170, 2, "bfloat16", (128, 128))
    indices = {key: np.int32(x) for key, x in SNAPSHOTS.items()}
    text = lower_for_cuda(caller(CHUNKED, "mosaic"), tokens | {"initial_state": pool} | indices)
    assert text.count("custom_call @mosaic_gpu_v2") == 2


@pytest.mark.gpu
@pytest.mark.parametrize("name", [CHUNKED, "causal_conv1d"])
def test_a_donated_pool_is_not_copied(name):
    tokens, weights, pool = tokens_and_pool(name, 1, 4170, 4000, "bfloat16", (128, 128))
    arrays = tokens | weights | {key: np.int32(x) for key, x in SNAPSHOTS.items()}
    step = jax.jit(lambda pool, x: caller(name, None)(x | with_pool(name, pool)), donate_argnums=0)
    assert step.lower(pool, arrays).compile().memory_analysis().temp_size_in_bytes < pool.nbytes / 4
