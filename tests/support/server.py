"""Plays a server's history on a layer's pool, and holds each result against the request run alone.

Every call has one of two shapes, so a compiled program or a CUDA graph serves all of them.
"""

from dataclasses import dataclass

import numpy as np

from tests.support import assert_close, normal

WIDTH, SLOTS, ROWS, TOKENS, DEPTH, LONGEST = 32, 24, 4, 150, 3, 400


@dataclass
class Request:
    """Its tokens so far, and the slot with the state after them. A prefix's slot is not its own."""

    tokens: np.ndarray
    slot: int
    owns_slot: bool = False


class Server:
    """`layer` has `alone(x)`, `call(x, **indices)` on its pool, and `pool()` as NumPy arrays."""

    def __init__(self, layer, random):
        self.layer, self.random = layer, random
        self.rng = np.random.default_rng(random.getrandbits(32))
        self.free, self.running = list(range(SLOTS)), []
        self.prefixes = [Request(np.zeros((0, WIDTH), np.float32), -1)]

    def play(self, steps):
        for _ in range(steps):
            self.random.shuffle(self.free)
            self.random.choice([self.prefill_and_decode, self.speculate])()
            while len(self.running) > ROWS:  # Their slots stay dirty.
                self.free.append(self.running.pop(0).slot)

    def prefill_and_decode(self):
        rows, left = [], TOKENS - ROWS
        for request in self._batch():
            count = min(self.random.choice([0, 1, 1, 5, 9, 64, 70, 130]), left)
            count = min(count, LONGEST - 20 - len(request.tokens)) if request else count
            row = {
                "state_indices": -1,
                "start_indices": 0,
                "snapshot_at": 0,
                "snapshot_indices": -1,
            }
            if request:
                stays = request.owns_slot and self.random.random() < 0.7
                row["state_indices"] = request.slot if stays else self.free.pop()
                if count >= 64 and len(self.prefixes) < 4:
                    at = 64 * self.random.randint(1, count // 64)
                    row |= {"snapshot_at": at, "snapshot_indices": self.free.pop()}
            rows.append((request, max(count, 0), row))
            left -= max(count, 0)
        for request, history, row in self._run(rows, TOKENS):
            if row["snapshot_indices"] >= 0:
                prefix = history[: len(request.tokens) + row["snapshot_at"]]
                self.prefixes.append(Request(prefix, row["snapshot_indices"]))
            self._go_on(request, history, row["state_indices"], [row["state_indices"]])

    def speculate(self):
        """Writes a state for some of the drafts, and accepts the drafts up to one of those."""
        rows = []
        for request in self._batch():
            count = self.random.randint(1, DEPTH) if request else 0
            slots = [self.free.pop() if self.random.random() < 0.7 else -1 for _ in range(count)]
            slots += [0] * (DEPTH - count)  # Past the sequence's end, they count for nothing.
            rows.append((request, count, {"state_indices": slots, "start_indices": -1}))
        for request, history, row in self._run(rows, ROWS * DEPTH):
            slots = row["state_indices"][: len(history) - len(request.tokens)]
            if written := [t for t, slot in enumerate(slots) if slot >= 0]:
                last = self.random.choice(written)
                self._go_on(request, history[: len(request.tokens) + last + 1], slots[last], slots)

    def _batch(self):
        """Running requests, new ones from a prefix or from nothing, and None for padding rows."""
        new = [self.random.choice(self.prefixes) for _ in range(ROWS - 1)]
        choices = [*self.running, *(Request(x.tokens, x.slot) for x in new), None]
        return self.random.sample(choices, ROWS)

    def _run(self, rows, length):
        x = np.full((length, WIDTH), np.nan, np.float32)
        offsets = np.cumsum([0, *(count for _, count, _ in rows)])
        spans = list(map(slice, offsets, offsets[1:]))
        written, is_real = set(), np.zeros(length, bool)
        for (request, count, row), span in zip(rows, spans, strict=True):
            if request:
                x[span], is_real[span] = normal(self.rng, count, WIDTH), True
                row["start_indices"], slots = request.slot, row["state_indices"]
                written |= {*slots[:count]} if isinstance(slots, list) else {slots}
                written.add(row.get("snapshot_indices", -1))
        indices = {key: np.int32([row[key] for *_, row in rows]) for key in rows[0][2]}

        before = self.layer.pool()
        y = self.layer.call(x[None], cu_seqlens=np.int32(offsets), **indices)[0]
        assert not y[~is_real].any()
        others = sorted(set(range(SLOTS)) - written)
        for old, new in zip(before, self.layer.pool(), strict=True):
            assert old[others].tobytes() == new[others].tobytes()
        found = []
        for (request, _, row), span in zip(rows, spans, strict=True):
            if request:
                history = np.concatenate([request.tokens, x[span]])
                alone = self.layer.alone(
                    np.pad(history, ((0, LONGEST - len(history)), (0, 0)))[None]
                )
                assert_close(y[span], alone[0, len(request.tokens) : len(history)], 1e-4)
                found.append((request, history, row))
        return found

    def _go_on(self, request, tokens, slot, used):
        spent = {*used, *[request.slot] * request.owns_slot} - {slot, -1}
        self.free += sorted(spent)
        self.running = [x for x in self.running if x is not request]
        self.running.append(Request(tokens, slot, owns_slot=True))
