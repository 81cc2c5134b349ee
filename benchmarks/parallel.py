"""Times one rank's share of a delta rule that is cut along time, beside a plain call of its size.

It needs one GPU. The rank receives its own summaries in place of its neighbours', as if every
device held the same tokens, so all its arithmetic is measured and nothing of the network.
"""

import argparse
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import q7x2_jax
from q7x2_jax._timing import kernels_us
from q7x2_jax.cost._calibration.gates import trained_rates
from q7x2_jax.parallel._peers import Peers
from q7x2_jax.parallel._rule import Rule, Tokens, run

RANKS, HEAD = 8, 128
GATES = {
    "trained": lambda x: -trained_rates(x.shape[2]) * jnp.exp(x - 0.5),
    "all forget": lambda x: jax.nn.log_sigmoid(x) / 16,
    "0": jnp.zeros_like,
}
_BOUND = 2e-2  # On the relative error of a result or gradient, in root mean squares.
_ROW = "{:15} {:8} {:>9} {:>9} {:>6} {:>13} {:>13} {:>6} {:>8}"


class Alone(Peers):
    """A rank in the middle. The barriers keep XLA from knowing what it receives."""

    def rank(self) -> Array:
        return lax.optimization_barrier(jnp.int32(self.count // 2))

    def shift(self, arrays: Any, distance: int) -> Any:
        return lax.optimization_barrier(arrays)


def plain(implementation: Any, tokens: Tokens, **states: Any) -> Any:
    return q7x2_jax.chunk_gated_delta_rule(
        **tokens._asdict(), implementation=implementation, **states
    )


def one_rank(implementation: Any, tokens: Tokens) -> Any:
    rule = Rule(Alone((), RANKS), implementation, HEAD**-0.5, normalize=False, chunk=64)
    return run(rule, tokens, None, None, False)


def forward(function: Any, tokens: Tokens, d_out: Array) -> list[Array]:
    return [function(tokens)[0]]


def both(function: Any, tokens: Tokens, d_out: Array) -> list[Array]:
    out, pull_back = jax.vjp(lambda tokens: function(tokens)[0], tokens)
    return jax.tree.leaves((out, pull_back(d_out)))


def with_states(implementation: Any, tokens: Tokens, d_out: Array, state: Any, d_state: Any) -> Any:
    """A plain call's output and gradients, and the state and gradient that it hands on."""
    (out, final), pull_back = jax.vjp(
        lambda xs, state: plain(implementation, xs, initial_state=state, output_final_state=True),
        tokens,
        state,
    )
    d_tokens, d_initial = pull_back((d_out, d_state))
    return jax.tree.leaves((out, d_tokens)), final, d_initial


def make_inputs(length: int, key_heads: int) -> tuple[Tokens, Array]:
    keys, heads = iter(jax.random.split(jax.random.key(0, impl="rbg"), 6)), 2 * key_heads

    def normal(*shape: int) -> Array:
        return jax.random.normal(next(keys), (1, length, *shape))

    q, k = (
        x / jnp.linalg.norm(x, axis=3, keepdims=True)
        for x in (normal(key_heads, HEAD) for _ in "qk")
    )
    q, k, v, d_out = (
        x.astype(jnp.bfloat16) for x in (q, k, normal(heads, HEAD), normal(heads, HEAD))
    )
    return Tokens(q, k, v, normal(heads), jax.nn.sigmoid(normal(heads))), d_out


@jax.jit
def error(got: Array, right: Array) -> Array:
    got, right = got.astype(jnp.float32), right.astype(jnp.float32)
    return jnp.nan_to_num(jnp.sqrt(jnp.sum((got - right) ** 2) / jnp.sum(right**2)), nan=jnp.inf)


def measure(program: Any, arguments: Any) -> tuple[Counter[str], float]:
    """The median call's µs by kernel, and the µs that pass for each of several calls in a row."""
    calls = []
    for kernels in kernels_us(program, arguments, 3):
        calls.append(Counter[str]())
        for name, us in kernels:
            calls[-1][name] += us
    rounds = []
    for _ in range(3):
        start = time.perf_counter()
        jax.block_until_ready([program(*arguments) for _ in range(4)])
        rounds.append((time.perf_counter() - start) * 1e6 / 4)
    return sorted(calls, key=Counter.total)[1], statistics.median(rounds)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.parallel", description=__doc__)
    parser.add_argument("--tokens", type=int, default=32768, help="on one rank")
    parser.add_argument("--key-heads", type=int, default=16, help="value heads are twice as many")
    parser.add_argument("--implementation", choices=["triton", "mosaic", "xla"])
    parser.add_argument("--kernels", action="store_true", help="also print each kernel's time")
    given = parser.parse_args()
    name, zeros = given.implementation, np.zeros((1, 2 * given.key_heads, HEAD, HEAD), np.float32)
    create = partial(make_inputs, given.tokens, given.key_heads)
    shapes = jax.eval_shape(create)
    jobs: dict[Any, Any] = {
        (passes, function): (partial(passes, partial(function, name)), *shapes)
        for function in (one_rank, plain)
        for passes in (both, forward)
    }
    jobs |= {with_states: (partial(with_states, name), *shapes, zeros, zeros), create: (create,)}
    with ThreadPoolExecutor(len(jobs)) as pool:  # Lowering holds the GIL, and compiling does not.
        pending = {
            key: pool.submit(jax.jit(function).lower(*arguments).compile)
            for key, (function, *arguments) in jobs.items()
        }
    programs = {key: future.result() for key, future in pending.items()}

    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, 1 of {RANKS} × {given.tokens}")
    titles = "plain µs", "rank µs", "ratio", "plain elapsed", "rank elapsed", "ratio", "error"
    print(_ROW.format("g", "passes", *titles))
    (unscaled, d_out), worst = programs[create](), 0.0
    for gates, from_noise in GATES.items():
        arguments, states = (unscaled._replace(g=from_noise(unscaled.g)), d_out), [zeros, zeros]
        for _ in range(RANKS + 1):  # The last call follows all that a chain of summaries covers.
            right, *states = programs[with_states](*arguments, *states)
        for passes in (forward, both):
            wrong = max(map(float, map(error, programs[passes, one_rank](*arguments), right)))
            (base, base_elapsed), (rank, elapsed) = (
                measure(programs[passes, function], arguments) for function in (plain, one_rank)
            )
            cells = (
                cell
                for x, y in ((base.total(), rank.total()), (base_elapsed, elapsed))
                for cell in (f"{x:.0f}", f"{y:.0f}", f"{y / x:.2f}")
            )
            print(_ROW.format(gates, passes.__name__, *cells, f"{wrong:.1e}"), flush=True)
            if given.kernels:
                print("   ", ", ".join(f"{kernel[:32]} {us:.1f}" for kernel, us in rank.items()))
            worst = max(worst, wrong)
    if worst > _BOUND:
        print(f"WRONG: the rank's results differ from those of plain calls by {worst:.1e}")
    return int(worst > _BOUND)


if __name__ == "__main__":
    sys.exit(main())
