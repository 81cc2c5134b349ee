"""Calls on a server's pool, and what they must give: each sequence's results when it runs alone."""

import itertools

import jax
import numpy as np

import q7x2_jax
from tests.support import as_numpy, assert_close, normal
from tests.support.rule import channel_inputs, rule_inputs

RULES = "chunk_gated_delta_rule", "recurrent_gated_delta_rule"


def tokens_and_pool(
    name, batch, length, slots, dtype="float32", sizes=(16, 8), per_channel=False, **options
):
    """The op's arrays with tokens, its other ones, and a pool."""
    rng = np.random.default_rng(5)
    if name not in RULES:
        weights = {"weight": normal(rng, 24, 4, dtype=dtype), "bias": normal(rng, 24)}
        return (
            {"x": normal(rng, batch, length, 24, dtype=dtype)},
            weights,
            normal(rng, slots, 3, 24),
        )
    tokens = (channel_inputs if per_channel else rule_inputs)(
        batch, length, (1, 2), sizes, dtype, state=False, **options
    )
    tokens["g"] /= 16  # The first state has to matter at the end.
    return tokens, {}, normal(rng, slots, 2, *sizes)


def run_alone(name, tokens, weights, state):
    """A sequence's outputs and its state after each token, and first before them, in NumPy."""
    tokens, states, outputs = {x: as_numpy(y) for x, y in tokens.items()}, [as_numpy(state)], []
    for values in zip(*tokens.values(), strict=True):
        at, state = dict(zip(tokens, values, strict=True)), states[-1]
        if name in RULES:
            state = state * np.exp(at["g"]).reshape(2, -1, 1)
            error = at["v"] - at["k"][0] @ state
            state = state + at["k"][..., None] * (at["beta"][:, None] * error)[:, None]
            out = at["q"][0] @ state / np.sqrt(state.shape[1])
        else:
            window = np.vstack([state, at["x"]])
            out = (window * as_numpy(weights["weight"]).T).sum(0) + weights["bias"]
            state, out = window[1:], out / (1 + np.exp(-out))
        states.append(state)
        outputs.append(out)
    return outputs, states


def expected(name, tokens, weights, pool, indices, refused=()):
    """The output, and the states of the slots that are written."""
    like = tokens["v" if name in RULES else "x"]
    out, written = np.zeros(like.shape), {}
    offsets = np.broadcast_to(
        indices.get("cu_seqlens", [0, like.shape[1]]), (len(like), _n(indices))
    )
    spans = [(row, slice(*x)) for row, own in enumerate(offsets) for x in itertools.pairwise(own)]
    for n, span in enumerate(spans):
        slots = np.asarray(indices["state_indices"][n])
        if n in refused:
            out[span] = np.nan
        if n in refused or (slots.ndim == 0 and slots < 0):
            continue
        start = indices.get("start_indices", indices["state_indices"])[n]
        state = pool[start] if start >= 0 else np.zeros_like(pool[0])
        outputs, states = run_alone(name, {x: y[span] for x, y in tokens.items()}, weights, state)
        out[span] = np.reshape(outputs, out[span].shape)
        writes = list(zip(slots, states[1:], strict=False)) if slots.ndim else [(slots, states[-1])]
        if "snapshot_at" in indices and indices["snapshot_indices"][n] >= 0:
            writes.append((indices["snapshot_indices"][n], states[indices["snapshot_at"][n]]))
        written |= {int(slot): x for slot, x in writes if slot >= 0}
    return out, written


def _n(indices):
    return np.shape(indices.get("cu_seqlens", [0, 0]))[-1]


def with_pool(name, pool):
    return {"state" if name == "causal_conv1d_update" else "initial_state": pool}


def in_jax(name, module=q7x2_jax, **options):
    """A caller for `check_call`. It keeps its compiled programs, and traces the indices."""
    return jax.jit(lambda arrays: getattr(module, name)(**arrays, **options))


def check_call(call, name, tokens, weights, pool, indices, *, refused=(), bound=1e-4, turn=False):
    """Slots that are not read hold NaN, and those that are not written must keep their bits."""
    indices = {key: np.int32(x) for key, x in indices.items()}
    pool = pool.copy()
    starts = indices.get("start_indices", indices["state_indices"])
    pool[~np.isin(np.arange(len(pool)), starts)] = np.nan
    wanted, written = expected(name, tokens, weights, pool, indices, refused)
    given = np.ascontiguousarray(pool.mT) if turn else pool
    out, after = map(np.asarray, call(tokens | weights | with_pool(name, given) | indices))
    assert (after.dtype, after.shape) == (given.dtype, given.shape)
    after = after.mT if turn else after
    assert np.array_equal(np.isnan(as_numpy(out)), np.isnan(wanted))
    assert not as_numpy(out)[wanted == 0].any()
    assert_close(np.nan_to_num(as_numpy(out)), np.nan_to_num(wanted), bound, "output")
    for slot in range(len(pool)):
        if slot in written:
            assert_close(after[slot], written[slot], bound, f"slot {slot}")
        else:
            assert after[slot].tobytes() == pool[slot].tobytes(), f"slot {slot}"


# Prefill and decode: a new request, an empty one that copies its state, a decode step from a shared
# prefix, a long padding row, a prompt from that prefix, and a step in its own slot.
MIXED = {
    "cu_seqlens": [2, 132, 132, 133, 150, 278, 281],
    "state_indices": [0, 1, 2, -1, 4, 5],
    "start_indices": [-1, 9, 9, 0, 9, 5],
}
SNAPSHOTS = MIXED | {
    "snapshot_at": [64, 0, 7, 7, 128, -1],
    "snapshot_indices": [6, -1, -1, 5, 7, -1],
}
DRAFTS = {
    "cu_seqlens": [1, 4, 4, 6, 9, 10, 10],
    "state_indices": [[0, 1, 2], [3, 3, 3], [-1, 4, 0], [-1, -1, -1], [5, 99, 4], [-1, -1, -1]],
    "start_indices": [0, -1, 9, 9, -1, 8],
}


def changed(indices, **changes):
    """Each change is a sequence's number and its new entry."""
    found = {key: list(x) for key, x in indices.items()}
    for key, (number, value) in changes.items():
        found[key][number] = value
    return found


# For each fault: the indices, the sequences that it concerns, and the error on the host.
FAULTS = {
    "past the pool": (
        changed(SNAPSHOTS, state_indices=(0, 10)),
        [0],
        "state_indices must be below",
    ),
    "start past it": (
        changed(SNAPSHOTS, start_indices=(2, 10)),
        [2],
        "start_indices must be below",
    ),
    "twice": (changed(SNAPSHOTS, state_indices=(2, 4)), [2, 4], "slot 4 2 times"),
    "overwritten start": (changed(SNAPSHOTS, start_indices=(4, 2)), [4], "slot 2 for sequence 4"),
    "start at a snapshot": (changed(SNAPSHOTS, start_indices=(2, 6)), [2], "slot 6 for sequence 2"),
    "snapshot twice": (changed(SNAPSHOTS, snapshot_indices=(0, 7)), [0, 4], "slot 7 2 times"),
    "snapshot on a state": (changed(SNAPSHOTS, snapshot_indices=(0, 2)), [0, 2], "slot 2 2 times"),
    "snapshot on its own": (changed(SNAPSHOTS, snapshot_indices=(0, 0)), [0], "slot 0 2 times"),
    "snapshot past the pool": (changed(SNAPSHOTS, snapshot_indices=(0, 10)), [0], "must be below"),
    "snapshot at 0": (changed(SNAPSHOTS, snapshot_at=(0, 0)), [0], "positive multiple of 64"),
    "snapshot at 65": (changed(SNAPSHOTS, snapshot_at=(0, 65)), [0], "positive multiple of 64"),
    "snapshot too late": (changed(SNAPSHOTS, snapshot_at=(4, 192)), [4], "got 192 for sequence 4"),
}
DRAFT_FAULTS = {
    "too long": (changed(DRAFTS, cu_seqlens=(0, 0)), [0], "got 3 for 4 tokens"),
    "past the pool": (changed(DRAFTS, state_indices=(3, [-1, 10, -1])), [3], "must be below"),
    "twice in one": (changed(DRAFTS, state_indices=(3, [7, -1, 7])), [3], "slot 7 2 times"),
    "twice": (changed(DRAFTS, state_indices=(3, [-1, -1, 4])), [2, 3], "slot 4 2 times"),
    "overwritten start": (changed(DRAFTS, start_indices=(3, 1)), [3], "slot 1 for sequence 3"),
}
