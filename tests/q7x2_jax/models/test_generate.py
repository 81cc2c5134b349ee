import jax
import jax.numpy as jnp
import numpy as np
import pytest

from q7x2_jax.models import _programs
from q7x2_jax.models._sampling import Sampler, decode, padded_length
from tests.support.causal_lm import FULL, IDS, LINEAR, MASK, MIXED, make_model, with_layers

STEPS = 10


def generate(model=None, **options):
    options = {"max_new_tokens": STEPS, "attention_mask": MASK} | options
    return np.asarray((model or make_model()).generate(IDS, **options))


@pytest.mark.parametrize("kinds", [(LINEAR, FULL), (FULL, LINEAR)])
def test_each_greedy_token_is_the_likeliest_after_those_before_it(kinds):
    model = make_model(with_layers(MIXED, *kinds))
    tokens = generate(model)
    assert tokens.shape == (4, STEPS) and tokens.dtype == np.int32
    mask = np.pad(MASK, ((0, 0), (0, STEPS)), constant_values=1)
    logits, _ = model(np.concatenate([IDS, tokens], axis=1), attention_mask=mask)
    for row, real, own in zip(np.asarray(logits), mask, tokens, strict=True):
        assert row[real == 1][-STEPS - 1 : -1].argmax(axis=1).tolist() == own.tolist()


def ended(tokens, ends):
    rows = tokens.copy()
    for row in rows:
        for first in np.flatnonzero(np.isin(row, ends))[:1]:
            row[first:] = row[first]
    return rows


def test_a_row_repeats_its_end_token():
    free = generate()
    ends = [free[0, 0], free[1, 4]]
    assert (ended(free, ends) != free).any(axis=1)[:2].all()
    np.testing.assert_array_equal(generate(eos_token_id=ends), ended(free, ends))


def test_the_end_token_is_the_configs_by_default():
    free = generate()
    model = make_model(MIXED | {"eos_token_id": int(free[1, 4])})
    np.testing.assert_array_equal(generate(model), ended(free, free[1, 4]))
    assert (generate(model) != free).any()


def test_the_loop_stops_when_every_row_has_ended():
    steps = []

    def advance(tokens, cache):
        jax.debug.callback(lambda: steps.append(1), ordered=True)
        return jax.nn.one_hot(tokens + 1, 9), cache

    first = jax.nn.one_hot(jnp.array([0, 2]), 9)
    tokens, _ = decode(advance, first, (), Sampler(), jnp.array([3]), jnp.int32(6), room=8)
    assert tokens[:, :6].tolist() == [[0, 1, 2, 3, 3, 3], [2, 3, 3, 3, 3, 3]]
    jax.effects_barrier()
    assert len(steps) == 3


def test_new_lengths_and_numbers_reuse_a_program(monkeypatch):
    options = {"key": jax.random.key(0), "top_k": 5}
    first = generate(temperature=1.0, top_p=0.9, **options)
    np.testing.assert_array_equal(
        first[:, :3], generate(temperature=1, top_p=0.9, max_new_tokens=3, **options)
    )
    assert (first != generate()).any()
    np.testing.assert_array_equal(generate(top_p=0.9, **options), first)
    np.testing.assert_array_equal(generate(temperature=0, top_p=0.9, **options), generate())
    monkeypatch.setattr(_programs, "decode", None)  # Another trace would fail.
    for length in (1, 7, 24):
        ids = jnp.asarray(IDS[:, :length])
        tokens = make_model().generate(
            ids, max_new_tokens=length, temperature=0.5, top_p=0.5, **options
        )
        assert tokens.shape == (4, length)


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0.7, "top_k": 3, "key": jax.random.key(0)}],
    ids=["greedy", "top_k"],
)
def test_several_samples_with_their_log_probs(options):
    model, ends = make_model(), [3, 14, 25, 36]
    tokens, scores = model.generate(
        IDS,
        attention_mask=MASK,
        max_new_tokens=STEPS,
        num_samples=3,
        return_log_probs=True,
        eos_token_id=ends,
        **options,
    )
    is_end = np.isin(tokens, ends)
    is_answer = is_end.cumsum(axis=1) - is_end == 0
    assert is_answer[:, -1].any() and not is_answer.all()
    assert (tokens[::3] == tokens[1::3]).all() == (not options)
    wanted = model.log_probs(
        np.hstack([IDS.repeat(3, axis=0), tokens]),
        attention_mask=np.hstack([MASK.repeat(3, axis=0), is_answer]),
        temperature=options.get("temperature", 1),
    )
    np.testing.assert_allclose(scores, wanted[:, -STEPS:], atol=1e-4)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "wanted"),
    [
        (None, None, None, [0.1, 0.4, 0.2, 0.3]),
        (0.5, None, 1.0, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        (1.0, 3, None, [0, 4 / 9, 2 / 9, 3 / 9]),
        (1.0, 99, 0.72, [0, 4 / 9, 2 / 9, 3 / 9]),
        (1.0, 3, 0.72, [0, 4 / 7, 0, 3 / 7]),
        (1.0, None, 0.01, [0, 1, 0, 0]),
        (1e-42, None, None, [0, 1, 0, 0]),
    ],
)
def test_the_samples_follow_their_distribution(temperature, top_k, top_p, wanted):
    sampler = Sampler.checked(jax.random.key(0), temperature, top_k, top_p)
    logits = np.broadcast_to(np.log([0.1, 0.4, 0.2, 0.3]) + 5, (20000, 4))
    tokens, later = (jax.jit(Sampler.pick)(sampler, logits, step) for step in (0, 1))
    shares = np.bincount(tokens, minlength=4) / len(tokens)
    np.testing.assert_allclose(shares, wanted, atol=0.012)
    assert ((shares == 0) == (np.array(wanted) == 0)).all()
    assert (tokens != later).any() == (max(wanted) < 1)


def test_under_jit_a_row_without_a_meaning_gives_minus_one():
    ids, mask = IDS.copy(), MASK.copy()
    ids[0, 3], mask[3] = 99, 0
    run = jax.jit(
        lambda model, ids, mask: model.generate(ids, attention_mask=mask, max_new_tokens=STEPS)
    )
    tokens = np.asarray(run(make_model(), ids, mask))
    assert (tokens[[0, 3]] == -1).all()
    np.testing.assert_array_equal(tokens[1:3], generate()[1:3])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_new_tokens": -1}, "max_new_tokens must be at least 0"),
        ({"temperature": 0.7}, "needs a key"),
        ({"temperature": 0.7, "key": 0}, "needs a key"),
        ({"top_p": 0.9}, "needs a key"),
        ({"temperature": -1}, "temperature must not be negative"),
        ({"num_samples": 0}, "num_samples must be at least 1"),
        ({"top_k": 0}, "top_k must be at least 1"),
        ({"top_p": 90}, "top_p must be above 0 and at most 1"),
        ({"eos_token_id": "</s>"}, "eos_token_id must be a token id or a list"),
        ({"attention_mask": MASK * [[1], [1], [0], [1]]}, "no token in row 2"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        generate(**options)


def test_a_long_prompt_is_padded_by_at_most_a_quarter_to_one_of_a_few_sizes():
    for rows in (1, 3, 128):
        sizes = {length: padded_length(rows, length) for length in range(1, 32769)}
        assert len({*sizes.values()}) <= 25
        assert all(n <= size <= max(1.25 * n, n + 1024 // rows + 256) for n, size in sizes.items())
