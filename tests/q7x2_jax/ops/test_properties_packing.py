"""Drawn offsets, cut points and slots. They are traced, so each op compiles for one shape only."""

import math
from functools import cache, partial
from typing import NamedTuple

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import q7x2_jax
from q7x2_jax import reference
from tests.support import (
    as_numpy,
    assert_close,
    exact_with_gradients,
    float64,
    is_float,
    normal,
    rms,
    tolerance,
    with_gradients,
)
from tests.support.rule import TOKENS, rule_inputs
from tests.support.strategies import SEARCHING, examples, offsets, positions, seeds, slots

ROWS, COUNT, POOL = 2, 3, 7
on_both = pytest.mark.parametrize("implementation", ["xla", "triton"])


class Call(NamedTuple):
    """An op with states, on `ROWS` rows of `COUNT` sequences."""

    op: str
    implementation: str
    length: int
    options: tuple = ()

    def draw(self, data):
        """Arrays, and cotangents of the output and the final state, with NaN for padding."""
        packing = offsets(ROWS, COUNT, self.length)
        if self.implementation == "mosaic":  # The 16-bit bounds are for means of many values.
            packing = packing.filter(lambda x: np.ptp(x, axis=1).sum() >= 64)
        packing, seed = data.draw(packing, label="offsets"), data.draw(seeds, label="seed")
        rng = np.random.default_rng([seed, 1])
        if self.op == "causal_conv1d":
            arrays = conv_inputs(rng, self.length) | {"cu_seqlens": packing}
        else:
            fused = self.implementation == "mosaic"
            heads = ((1, 2), (128, 128), "bfloat16") if fused else ((2, 4), (7, 5), "float32")
            arrays = rule_inputs(ROWS, self.length, *heads, offsets=packing, seed=seed)
            arrays["g"] *= data.draw(st.sampled_from([1, 0.01, 16]), label="decay")
            arrays["beta"] *= 1 if fused else 2
        out, state = arrays["x" if "x" in arrays else "v"], arrays["initial_state"]
        cotangents = [normal(rng, *x.shape, dtype=x.dtype) for x in (out, state)]
        padding = ~within(packing[:, 0], packing[:, -1], self.length)
        for x in (*(arrays[name] for name in self.tokens), cotangents[0]):
            x[padding] = math.nan
        return arrays, cotangents

    @property
    def tokens(self):
        return ("x",) if self.op == "causal_conv1d" else TOKENS

    def run(self, arrays, cotangents):
        """The results and the gradients, by name."""
        op, options = getattr(q7x2_jax, self.op), dict(self.options, output_final_state=True)
        options["implementation"] = self.implementation
        if self.op == "recurrent_gated_delta_rule":  # Its backward pass is the chunked rule's.
            return by_name(compiled(op, **options)(**arrays), {})
        return by_name(*with_gradients(op, arrays, cotangents, **options))

    def assert_exact(self, found, arrays, cotangents):
        definition = reference.causal_conv1d if "x" in arrays else reference.chunk_gated_delta_rule
        exact = exact_with_gradients(definition, arrays, cotangents, output_final_state=True)
        for name, wanted in by_name(*exact).items():
            if name in found:
                assert_close(found[name], wanted, self.bound(name, arrays), name)

    def bound(self, name, arrays):
        bounds = tolerance(arrays[self.tokens[0]].dtype, rule="x" not in arrays)
        if name in ("out", "state"):
            return bounds.outputs
        return bounds.gate_gradients if name in ("g", "beta") else bounds.gradients


def conv_inputs(rng, length, states=ROWS * COUNT):
    return {
        "x": normal(rng, ROWS, length, 9),
        "weight": normal(rng, 9, 3),
        "bias": normal(rng, 9),
        "initial_state": normal(rng, states, 2, 9),
    }


def within(starts, ends, length):
    return (starts[:, None] <= np.arange(length)) & (np.arange(length) < ends[:, None])


def by_name(results, gradients):
    return jax.tree.map(np.array, dict(zip(("out", "state"), results, strict=False)) | gradients)


@cache
def compiled(function, **options):
    return jax.jit(partial(function, **options))


def exactly(definition, arrays, **options):
    with float64():
        wide = {name: as_numpy(x) if is_float(x) else x for name, x in arrays.items()}
        return jax.tree.map(np.asarray, compiled(definition, **options)(**wide))


CALLS = [
    Call(op, implementation, length, options)
    for op, length, options in (
        ("chunk_gated_delta_rule", 53, (("chunk_size", 16),)),
        ("recurrent_gated_delta_rule", 53, ()),
        ("causal_conv1d", 53, ()),
    )
    for implementation in ("xla", "triton")
]
if SEARCHING:  # So many chunks are enough for the kernels to scan a sequence in three pieces.
    CALLS.append(Call("chunk_gated_delta_rule", "triton", 790, (("chunk_size", 16),)))
with_states = pytest.mark.parametrize(
    "call",
    [*CALLS, pytest.param(Call("chunk_gated_delta_rule", "mosaic", 140), marks=pytest.mark.hopper)],
    ids=lambda call: f"{call.op}-{call.implementation}-{call.length}",
)


@with_states
@examples(6)
@given(data=st.data())
def test_any_packing_equals_the_definition_and_padding_gets_0(call, data):
    arrays, cotangents = call.draw(data)
    found, packing = call.run(arrays, cotangents), arrays["cu_seqlens"]
    call.assert_exact(found, arrays, cotangents)
    padding = ~within(packing[:, 0], packing[:, -1], call.length)
    for name in found.keys() & {"out", *call.tokens}:
        assert not found[name][padding].any(), name
    empty = np.diff(packing).ravel() == 0
    np.testing.assert_array_equal(found["state"][empty], arrays["initial_state"][empty])


@with_states
@examples(4)
@given(data=st.data(), kept=st.lists(st.booleans(), min_size=6, max_size=6).filter(any))
def test_neighbours_never_matter(call, data, kept):
    arrays, cotangents = call.draw(data)
    clean, packing, kept = call.run(arrays, cotangents), arrays["cu_seqlens"], np.array(kept)
    spans = within(packing[:, :-1].ravel(), packing[:, 1:].ravel(), call.length)
    own = (spans & kept[:, None]).reshape(ROWS, COUNT, -1).any(axis=1)
    for x in (*(arrays[name] for name in call.tokens), cotangents[0]):
        x[~own] = math.nan
    arrays["initial_state"][~kept] = cotangents[1][~kept] = math.nan
    found = call.run(arrays, cotangents)
    for name in found.keys() - {"weight", "bias"}:
        part = kept if name.endswith("state") else own
        assert_close(found[name][part], clean[name][part], call.bound(name, arrays), name)


@with_states
@examples(4)
@given(data=st.data())
def test_cutting_anywhere_and_carrying_the_state_equals_one_pass(call, data):
    arrays, (d_out, d_state) = call.draw(data)
    packing = arrays["cu_seqlens"]
    cuts = np.int32(
        [[data.draw(st.integers(row[0], row[-1]), label="cut")] for row in packing.tolist()]
    )
    before = arrays | {"cu_seqlens": np.minimum(packing, cuts)}
    carried = call.run(before, [d_out, d_state])["state"]
    after = arrays | {"cu_seqlens": np.maximum(packing, cuts), "initial_state": carried}
    second = call.run(after, [d_out, d_state])
    first = call.run(before, [d_out, second.get("initial_state")])
    # Each pass takes the other's tokens as padding, and so gives them 0.
    joined = {name: first[name] + second[name] for name in first} | {"state": second["state"]}
    if "initial_state" in first:
        joined["initial_state"] = first["initial_state"]
    call.assert_exact(joined, arrays, [d_out, d_state])


@on_both
@examples(20)
@given(packing=offsets(ROWS, COUNT, 5), indices=slots(ROWS * COUNT, POOL), seed=seeds)
def test_the_rule_in_a_pool(implementation, packing, indices, seed):
    arrays = rule_inputs(ROWS, 5, (2, 4), (7, 5), offsets=packing, seed=seed)
    pool = normal(np.random.default_rng([seed, 1]), POOL, 4, 7, 5)
    arrays |= {"initial_state": pool, "state_indices": indices}
    found = compiled(q7x2_jax.recurrent_gated_delta_rule, implementation=implementation)(**arrays)
    wanted = exactly(reference.recurrent_gated_delta_rule, arrays)
    for pair in zip(found, wanted, strict=True):
        assert_close(*pair, tolerance("float32", rule=True).outputs)
    unused = np.setdiff1d(range(POOL), indices)
    np.testing.assert_array_equal(np.asarray(found[1])[unused], pool[unused])


@on_both
@examples(20)
@given(cut=positions(30), steps=st.integers(1, 3), indices=slots(ROWS, POOL), seed=seeds)
def test_updates_in_a_pool_go_on_from_any_prompt(implementation, cut, steps, indices, seed):
    rng = np.random.default_rng(seed)
    arrays, pool = conv_inputs(rng, 36, ROWS), normal(rng, POOL, 2, 9)
    (x, weight, bias, _), served = arrays.values(), (indices >= 0) & (indices < POOL)

    def up_to(end):
        ended = arrays | {"cu_seqlens": np.int32([[0, end]] * ROWS)}
        return exactly(reference.causal_conv1d, ended, output_final_state=True)

    pool[indices[served]] = up_to(cut)[1][served]
    update = compiled(q7x2_jax.causal_conv1d_update, implementation=implementation)
    (wanted, last), wanted_pool = up_to(cut + 2 * steps), pool.copy()
    wanted_pool[indices[served]] = last[served]
    for start in range(cut, cut + 2 * steps, 2):
        y, pool = update(x[:, start : start + 2], pool, weight, bias, state_indices=indices)
        exact = np.where(served[:, None, None], wanted[:, start : start + 2], 0)
        assert_close(y, exact, tolerance("float32").outputs)
    np.testing.assert_array_equal(pool, wanted_pool)


@on_both
@pytest.mark.parametrize("name", ["parametric_attention", "parametric_attention_pool"])
@examples(12)
@given(ends=offsets(1, 4, 300), poisoned=st.integers(0, 4), seed=seeds)
def test_any_ragged_rows_whatever_their_neighbours(name, implementation, ends, poisoned, seed):
    rng, lengths = np.random.default_rng(seed), np.diff(ends[0], prepend=np.int32(0))
    numbers = np.searchsorted(ends[0], np.arange(300), side="right")
    arrays = {"x": normal(rng, 300, 11), "query": normal(rng, 11, scale=0.5), "lengths": lengths}
    of_result = np.arange(5) if name.endswith("pool") else numbers
    cotangent = normal(rng, len(of_result), 11)
    arrays["x"][numbers == 5] = cotangent[of_result == 5] = math.nan
    (wanted,), exact = exact_with_gradients(getattr(reference, name), arrays, [cotangent])
    run = partial(with_gradients, getattr(q7x2_jax, name), implementation=implementation)
    bounds = tolerance("float32")

    (y,), gradients = run(arrays, [cotangent])
    assert_close(y, wanted, bounds.outputs)
    assert_close(gradients["x"], exact["x"], bounds.gradients)
    # It vanishes if no sequence has two rows.
    assert_close(gradients["query"], exact["query"], bounds.gradients, floor=rms(exact["x"]))

    arrays, cotangent = arrays | {"x": arrays["x"].copy()}, cotangent.copy()
    arrays["x"][numbers == poisoned] = cotangent[of_result == poisoned] = math.nan
    (y,), gradients = jax.tree.map(np.asarray, run(arrays, [cotangent]))
    assert_close(y[of_result != poisoned], wanted[of_result != poisoned], bounds.outputs)
    others = numbers != poisoned
    assert_close(gradients["x"][others], exact["x"][others], bounds.gradients)


@examples(50)
@given(ids=st.lists(st.sampled_from([0, 1, 2, -1]), min_size=16, max_size=16))
def test_offsets_of_any_segment_ids(ids):
    ids, most = np.int32(ids).reshape(2, 8), 4
    wanted = []
    for row in ids:
        real = np.flatnonzero(row)
        span = range(real[0], real[-1] + 1) if len(real) else range(0)
        starts = [t for t in span if t == span.start or row[t] != row[t - 1]]
        wanted.append(starts + [span.stop] * (most + 1))
    found = compiled(q7x2_jax.cu_seqlens_from_segment_ids, max_segments=most)(ids)
    assert found.tolist() == [
        row[: most + 1] if row[most] == row[-1] else [-1] * (most + 1) for row in wanted
    ]
    if any(row[most] != row[-1] for row in wanted):
        with pytest.raises(ValueError, match="max_segments is 4"):
            q7x2_jax.cu_seqlens_from_segment_ids(ids, most)
    else:
        assert q7x2_jax.cu_seqlens_from_segment_ids(ids, most).tolist() == found.tolist()
