"""A small server on a pool of states: continuous batching, prefix caching and speculation.

    python examples/serve.py [--same-bits]

The model has random weights. Each request must get the tokens that it gets when it runs alone.
`--same-bits` makes the layer batch-invariant, and shows how to do that with the rule itself.
"""

import sys
from collections import Counter, deque
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import jax
import numpy as np
from flax import nnx

from q7x2_jax import chunk_gated_delta_rule
from q7x2_jax.nn import GatedDeltaNet

VOCABULARY, WIDTH, ANSWER = 12, 32, 20
ROWS, TOKENS, DEPTH = 3, 96, 3  # The most requests and tokens in a step, and tokens for a request.
PREFIX = 64  # A snapshot is taken after a multiple of 64 tokens.
SLOTS = 16


class Model(nnx.Module):
    def __init__(self, rngs: nnx.Rngs, same_bits: bool) -> None:
        heads: Any = {"num_k_heads": 1, "num_v_heads": 2, "head_k_dim": 16, "head_v_dim": 16}
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.mixer = GatedDeltaNet(WIDTH, **heads, batch_invariant=same_bits, rngs=rngs)
        self.mixer.dt_bias[...] -= 3  # So that a wrong state would change the tokens.
        self.head = nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)

    def __call__(self, tokens: jax.Array, pool: Any = None, **indices: Any) -> Any:
        """The most likely token after each one, and the pool."""
        x = self.embed(tokens)[None] * WIDTH**0.5
        y, pool = self.mixer(x, cache=pool, **indices)
        return self.head(x + 2 * y)[0].argmax(axis=1), pool


run = nnx.jit(Model.__call__, donate_argnums=2)


@dataclass
class Request:
    """`slot` holds the state after the first `seen` tokens. −1 stands for a zero state."""

    tokens: list[int]
    prompt_length: int
    seen: int = 0
    slot: int = -1


class Server:
    def __init__(self, model: Model) -> None:
        self.model, self.pool = model, model.mixer.init_cache(SLOTS)
        self.free = list(range(SLOTS))  # A slot is never cleared.
        self.prefixes: dict[tuple[int, ...], int] = {}
        self.counts: Counter[str] = Counter()

    def serve(self, prompts: list[list[int]]) -> list[list[int]]:
        requests = [Request(list(prompt), len(prompt)) for prompt in prompts]
        waiting, running = deque(requests), list[Request]()
        while waiting or running:
            if waiting and len(running) < ROWS:
                running.append(self.admit(waiting.popleft()))
            if any(request.seen < request.prompt_length for request in running):
                self.prefill_and_decode(running)
            else:
                self.speculate(running)
            for request in [x for x in running if len(x.tokens) >= x.prompt_length + ANSWER]:
                running.remove(request)
                self.release(request.slot)
        return [x.tokens[x.prompt_length :][:ANSWER] for x in requests]

    def admit(self, request: Request) -> Request:
        slot = self.prefixes.get(tuple(request.tokens[:PREFIX]))
        if slot is not None and len(request.tokens) > PREFIX:
            request.seen, request.slot = PREFIX, slot
            self.counts["prefixes reused"] += 1
        return request

    def prefill_and_decode(self, running: list[Request]) -> None:
        """One call gives each request its next token, or takes as much of its prompt as fits."""
        pieces: list[list[int]] = []
        snapshots = []
        for request in running:
            room = TOKENS - sum(map(len, pieces)) - (len(running) - len(pieces) - 1)
            pieces.append(piece := request.tokens[request.seen :][:room])
            prefix = tuple(piece[:PREFIX])
            is_new = request.seen == 0 and len(prefix) == PREFIX and prefix not in self.prefixes
            if is_new and len(self.free) > ROWS * (DEPTH + 1):
                self.prefixes[prefix] = self.free.pop()
                snapshots.append(self.prefixes[prefix])
            else:
                snapshots.append(-1)
        slots = [x.slot if self.is_private(x.slot) else self.free.pop() for x in running]
        answers = self.call(
            *(running, pieces, TOKENS),
            state_indices=slots,
            snapshot_indices=snapshots,
            snapshot_at=[PREFIX] * len(running),
        )
        for request, slot, answer in zip(running, slots, answers, strict=True):
            request.seen, request.slot = request.seen + len(answer), slot
            if request.seen == len(request.tokens):
                request.tokens.append(answer[-1])

    def speculate(self, running: list[Request]) -> None:
        """Checks drafts in one call. Each leaves its state, and the last right one's is kept."""
        pieces = [with_drafts(request.tokens) for request in running]
        slots = [[self.free.pop() for _ in range(DEPTH)] for _ in running]
        answers = self.call(running, pieces, ROWS * DEPTH, state_indices=slots)
        for request, piece, own, answer in zip(running, pieces, slots, answers, strict=True):
            right = next((t for t in range(1, DEPTH) if piece[t] != answer[t - 1]), DEPTH)
            self.counts.update({"drafts accepted": right - 1, "drafts rejected": DEPTH - right})
            self.release(request.slot)
            request.tokens += answer[:right]
            request.seen, request.slot = request.seen + right, own.pop(right - 1)
            self.free += own

    def call(
        self, running: list[Request], pieces: list[list[int]], length: int, **slots: Any
    ) -> list[list[int]]:
        """Pads the tokens and the rows, so that each kind of step is one compiled program."""
        slots["start_indices"] = [request.slot for request in running]
        indices = {name: padded(x, ROWS, -1) for name, x in slots.items()}
        bounds = list(accumulate(map(len, pieces), initial=0))
        tokens = padded([token for piece in pieces for token in piece], length, 0)
        offsets = padded(bounds, ROWS + 1, bounds[-1])
        best, self.pool = run(self.model, tokens, self.pool, cu_seqlens=offsets, **indices)
        return [np.asarray(best)[start:stop].tolist() for start, stop in pairwise(bounds)]

    def is_private(self, slot: int) -> bool:
        return slot >= 0 and slot not in self.prefixes.values()

    def release(self, slot: int) -> None:
        self.free += [slot] * self.is_private(slot)


def padded(values: list[Any], length: int, filler: int) -> Any:
    array = np.array(values, np.int32)
    widths = [(0, length - len(array))] + [(0, 0)] * (array.ndim - 1)
    return np.pad(array, widths, constant_values=filler)


def with_drafts(tokens: list[int]) -> list[int]:
    """The last token, and then a guess: each token is followed by what followed it last time."""
    follower, piece = dict(pairwise(tokens)), tokens[-1:]
    while len(piece) < DEPTH:
        piece.append(follower.get(piece[-1], 0))
    return piece


def answer_alone(model: Model, prompt: list[int], length: int) -> list[int]:
    """With no cache: the whole text is run again for each token."""
    tokens = list(prompt)
    for _ in range(ANSWER):
        tokens.append(int(run(model, padded(tokens, length, 0))[0][len(tokens) - 1]))
    return tokens[len(prompt) :]


def count_differing_bits() -> int:
    """A server that calls the rule itself takes the chunked one, with resumable states."""
    q, k, v = jax.random.normal(jax.random.key(0), (3, 1, 70, 1, 16))
    tokens = {"q": q, "k": k, "v": v, "g": -abs(q[..., 0]) / 9, "beta": jax.nn.sigmoid(k[..., 0])}
    rule = partial(chunk_gated_delta_rule, normalize_qk=True, batch_invariant=True)
    in_training, _ = rule(**tokens)

    step = jax.jit(partial(rule, state_layout="resumable"), donate_argnames="initial_state")
    shape = jax.eval_shape(
        partial(rule, state_layout="resumable", output_final_state=True), **tokens
    )
    pool, outputs = jax.numpy.zeros((SLOTS, *shape[1].shape[1:])), []
    for start, stop in pairwise([0, *range(60, 71)]):  # A prompt, and then single tokens.
        piece = {name: x[:, start:stop] for name, x in tokens.items()}
        out, pool = step(**piece, initial_state=pool, state_indices=np.array([5]))
        outputs.append(out)
    return int((np.concatenate(outputs, axis=1) != in_training).sum())


def main(same_bits: bool = False) -> None:
    rng = np.random.default_rng(0)
    system = rng.integers(VOCABULARY, size=PREFIX).tolist()
    starts: list[list[int]] = [system, [], system, system, [], system]
    sizes = 9, 3, 30, 1, 150, 12
    prompts = [
        x + rng.integers(VOCABULARY, size=n).tolist() for x, n in zip(starts, sizes, strict=True)
    ]

    model = Model(nnx.Rngs(0), same_bits)
    server = Server(model)
    with jax.default_matmul_precision("highest"):  # TF32's rounding could tip a close choice.
        answers = server.serve(prompts)
        longest = max(map(len, prompts)) + ANSWER
        same = sum(
            answer_alone(model, x, longest) == y for x, y in zip(prompts, answers, strict=True)
        )
    print(", ".join(f"{count} {what}" for what, count in server.counts.items()))
    print(f"{same} of {len(prompts)} requests got the tokens that they get alone")
    if same_bits:
        print(f"{count_differing_bits()} outputs of the rule differ between serving and training")


if __name__ == "__main__":
    main(same_bits="--same-bits" in sys.argv[1:])
